"""The rollouter role: it samples and scores what the queue leases to it."""
