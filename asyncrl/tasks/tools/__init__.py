"""Tools are functions, methods and MCP servers that the model calls. They run in workers."""
