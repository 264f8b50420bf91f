"""The errors that callers are meant to catch."""

import math
from numbers import Integral, Real
from typing import cast


class InputError(ValueError):
    """Something that the caller can mend. The message names the cause."""


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def check_number(
    name: str, value: object, kind: type[float], least: float, most: float = math.inf
) -> None:
    """Refuse anything but a finite number of this kind, from `least` to `most`."""
    fits = isinstance(value, Integral if kind is int else Real) and not isinstance(value, bool)
    if not (fits and least <= cast(float, value) <= most and value != math.inf):
        noun = "a whole number" if kind is int else "a number"
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise InputError(f"{name} must be {noun} {bounds}, not {value!r}.")
