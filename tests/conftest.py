import os
import signal

import certlight  # noqa: F401 (for the released names, where it is not installed)

# Tests run side by side, on tensors too small to gain from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Some tests send Ctrl-C, which a run in the background would ignore.
signal.signal(signal.SIGINT, signal.default_int_handler)
