"""This package finds Hugging Face models, and describes their families, shapes and folders."""
