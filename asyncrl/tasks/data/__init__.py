"""Prompts: read from any source, turned into tokens, and served in a seeded order."""
