"""Packing makes one row of tokens from many sequences, and stores a common start only once."""
