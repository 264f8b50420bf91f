"""Without a GPU, Triton's interpreter stands in. It must be chosen before Triton is imported."""

import os

import torch

GPU = torch.cuda.is_available()
os.environ.setdefault("TRITON_INTERPRET", str(int(not GPU)))
