"""`check`, from Python."""

import os
from collections.abc import Callable
from pathlib import Path

from certlight.certify.errors import InputError
from certlight.certify.proofs import FailsError, NoEvidenceError
from certlight.certify.proofs.folder import Audit, check_folder


def check(
    folder: str | os.PathLike[str], *, workers: int = 1, progress: Callable[[int, int], None] | None = None
) -> Audit:
    """Checks a result folder from its own files, with code that shares nothing with the verifier.

    A verdict that `holds` is true of the network and the sample in the folder, if float64 follows IEEE 754 and the
    checker is right. For smoothing, it means that the radius follows from the stored votes.

    Args:
        folder: One that was written with proofs. In any other, only totals and votes can be checked.
        workers: Processes. With more than one, a script needs Python's `if __name__ == "__main__"`.
        progress: Is called with the number of records that are done, and their total.
    """
    if not any((path := Path(folder).expanduser()).joinpath(name).exists() for name in ("summary.json", "answer.json")):
        raise InputError(
            f"{folder} is no result folder; give the one that `certify --proofs` or `verify --proofs` wrote"
        )
    try:
        return check_folder(path, workers, progress)
    except (FailsError, NoEvidenceError) as error:
        raise InputError(f"{folder} cannot be checked: {error}") from None
