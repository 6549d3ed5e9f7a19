"""This package says what is learnt: advantages, losses, streams, and what they need."""
