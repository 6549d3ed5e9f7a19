"""The helpers that tests and benchmarks share."""
