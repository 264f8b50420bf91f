"""Without a GPU, Triton's interpreter stands in. It must be chosen before Triton is imported."""

import os

if "PYTEST_XDIST_WORKER" in os.environ:  # spinning threads would starve the other worker
    os.environ.update(OMP_NUM_THREADS="1", OMP_WAIT_POLICY="PASSIVE")

import torch

GPU = torch.cuda.is_available()
os.environ.setdefault("TRITON_INTERPRET", str(int(not GPU)))
