"""This package has the built-in rewards, and calls those that were written for other trainers."""
