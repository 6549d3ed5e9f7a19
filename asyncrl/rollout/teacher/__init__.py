"""A teacher scores sampled tokens. This package serves teachers, and asks them."""
