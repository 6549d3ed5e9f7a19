"""The engine that runs a real SGLang server."""
