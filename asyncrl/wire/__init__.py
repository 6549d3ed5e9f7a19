"""ZeroMQ sockets, and the typed, signed messages that cross them."""
