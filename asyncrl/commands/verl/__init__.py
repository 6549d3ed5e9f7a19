"""`asyncrl import verl` turns a verl launch script into a config."""
