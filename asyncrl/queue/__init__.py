"""The queue role: it owns the scheduler, the data cursor and every unfinished trajectory."""
