"""Hugging Face models: finding them, their shape, and their folders."""
