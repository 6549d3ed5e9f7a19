"""The work of the commands that stand beside training. `asyncrl.cli` parses their arguments."""
