"""Starting the roles, and watching over them. No training data passes through here."""
