"""All arithmetic, behind the protocol in `protocol.py`."""

import torch

from dssd.errors import InputError
from dssd.kernels.protocol import Kernels
from dssd.kernels.reference import ReferenceKernels


def choose_kernels(device: str = "auto", kernels: str = "auto") -> Kernels:
    """The tuned kernels for a device where there are some, or else the reference."""
    if kernels not in ("auto", "reference"):
        raise InputError(f"kernels must be 'auto' or 'reference', not {kernels!r}.")
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        place = torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"Cannot use the device {device!r}: {cause}") from error
    if place.type != "cpu" or kernels == "reference":
        return ReferenceKernels(place)

    from dssd.kernels.cpu import CpuKernels

    return CpuKernels()
