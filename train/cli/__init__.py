"""The commands that need no Trainer. Each module has a `main(argv)`, and imports torch only once it has parsed."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing() -> Iterator[None]:
    """Keeps the garbage collector off the objects that large imports make, now and at exit: that saves 0.5 s."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
