"""The cascade that answers a question, and the certifier and functions that ask it."""
