"""Many sequences as one row of tokens, with what they start with in common stored once."""
