"""Programs, and the worker processes that solve them. Only `encoding` imports torch."""
