"""This engine runs a real SGLang server."""
