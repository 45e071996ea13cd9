"""The one graph that networks lower to, and its operations."""
