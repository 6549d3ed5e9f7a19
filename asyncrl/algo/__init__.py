"""Advantages and the loss: pure functions."""
