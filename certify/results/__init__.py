"""Records, the folder that holds them, and all that is computed from them. Nothing here imports torch."""
