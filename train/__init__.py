"""Training and the command line. Nothing is imported here, so that `--help` answers at once."""

__all__: list[str] = []
