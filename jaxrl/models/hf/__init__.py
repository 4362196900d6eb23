"""Hugging Face's files: finding, reading and writing them."""
