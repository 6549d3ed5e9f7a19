"""`asyncrl import verl`: from a verl launch script to a config."""
