"""Errors that the user can mend."""


class InputError(ValueError):
    """Bad input. The message is one line that names the cause and the remedy."""


class UnsupportedError(InputError):
    """A network holds an operation for which there is no sound rule."""


class NoProgramError(Exception):
    """A sample cannot be put to a solver. The message is the reason that its record gets."""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in one line."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
