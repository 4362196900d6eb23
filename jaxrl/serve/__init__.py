"""An OpenAI-compatible server for a model that does not train."""
