"""The transformer, its parameters and its Hugging Face files."""
