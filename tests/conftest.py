import os

# Tests run side by side, on tensors too small to gain from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")
