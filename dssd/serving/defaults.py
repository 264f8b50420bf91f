"""A server's settings, and the environment variables that change them."""

import os
from contextlib import suppress

from dssd.errors import check_number
from dssd.pack.shipped import LARGEST_MODEL, SHIPPED_MODELS

MAX_SECONDS = 600.0  # of one visitor's job
# ZeroGPU counts a call at 1.5 times its declared length, against an anonymous visitor's 120 s.
ZERO_GPU_SECONDS = 80.0


def models(gpu: bool = False, first: str | None = None) -> list[str]:
    """The first is the default. DSSD_MODEL picks it, and DSSD_MODELS replaces the shipped ones."""
    listed = [name.strip() for name in os.environ.get("DSSD_MODELS", "").split(",") if name.strip()]
    offered = listed or [LARGEST_MODEL if gpu else "", *SHIPPED_MODELS]
    if not (listed or gpu):  # on a GPU, they would only be expanded again
        offered += [f"{name}:{type_}" for name in SHIPPED_MODELS for type_ in ("Q8_0", "Q4_0")]
    return list(dict.fromkeys(filter(None, (first or os.environ.get("DSSD_MODEL"), *offered))))


def memory_budget() -> int | None:
    """Bytes for all loaded models, if the operator has set that."""
    gigabytes = _number("DSSD_MEMORY_GB")
    return None if gigabytes is None else int(1e9 * gigabytes)


def max_seconds(unset: float = MAX_SECONDS) -> float:
    return _number("DSSD_MAX_SECONDS") or unset


def zero_gpu_seconds() -> float:
    return _number("DSSD_ZERO_GPU_SECONDS") or ZERO_GPU_SECONDS


def _number(variable: str) -> float | None:
    value: str | float = os.environ.get(variable, "")
    if value == "":
        return None
    with suppress(ValueError):
        value = float(value)
    check_number(variable, value, float, least=0.001)
    return float(value)
