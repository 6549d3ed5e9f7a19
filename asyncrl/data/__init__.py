"""Prompts: read from files or generated, tokenised once, and served in a seeded order."""
