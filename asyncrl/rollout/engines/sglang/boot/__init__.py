"""Scripts for the Python that has SGLang. They cannot import asyncrl, which it may lack."""
