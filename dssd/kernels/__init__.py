"""All arithmetic, behind the protocol in `protocol.py`."""

import logging
import platform
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from llvmlite.binding import get_host_cpu_name

from dssd.errors import InputError, first_line
from dssd.kernels.check import check_kernels
from dssd.kernels.protocol import Kernels
from dssd.kernels.reference import ReferenceKernels
from dssd.records.parts import Setup


def choose_kernels(device: str = "auto", kernels: str = "auto") -> Kernels:
    """The tuned kernels for a device where there are some, or else the reference."""
    if kernels not in ("auto", "reference", "transformers"):
        raise InputError(f"kernels must be 'auto', 'reference' or 'transformers', not {kernels!r}.")
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        place = torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        raise InputError(f"Cannot use the device {device!r}: {first_line(error)}") from error
    if place.type not in ("cpu", "cuda") or kernels == "reference":
        return ReferenceKernels(place)
    if place.type == "cuda":
        return checked_triton(place)

    from dssd.kernels.cpu import CpuKernels

    return CpuKernels()


def describe(kernels: Kernels) -> Setup:
    device, threads, clock = str(kernels.device), None, None
    if kernels.device.type == "cuda":
        gpu = torch.cuda.get_device_properties(kernels.device)
        device, clock = gpu.name, getattr(gpu, "clock_rate", 0) // 1000 or None
    elif kernels.device.type == "cpu":
        device = f"CPU ({platform.machine()}, {get_host_cpu_name()})"
        threads = getattr(kernels, "threads", torch.get_num_threads())
    family = kernels.name.partition(",")[0]
    return Setup(None, device, family, threads, clock, notice=kernels.notice)


@cache
def checked_triton(device: torch.device) -> Kernels:
    """The Triton kernels if they work on this device, or else the reference, with a notice."""
    try:
        from dssd.kernels.cuda import CudaKernels

        check_kernels(kernels := CudaKernels(device))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton, its compilers and the driver each have their own kinds
        notice = (
            f"The Triton kernels cannot be used ({first_line(error)}). PyTorch's are slower, "
            "and a near tie can change their text."
        )
        logging.getLogger("dssd").warning(notice)
        return ReferenceKernels(device, notice)
    return kernels


@contextmanager
def enough_gpu_memory(purpose: str) -> Iterator[None]:
    """Turns a lack of it into an InputError, and frees what the attempt had taken."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        traceback.clear_frames(error.__traceback__)
        torch.cuda.empty_cache()
        raise InputError(
            f"The GPU has too little free memory to {purpose}. Close other programs on it, or use "
            "a smaller model, a shorter context or the CPU."
        ) from error
