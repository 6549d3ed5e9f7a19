"""This package reads prompts from any source, tokenises them and serves them in a seeded order."""
