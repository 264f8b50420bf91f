"""The errors that callers are meant to catch."""

import math
import reprlib
from numbers import Integral, Real
from typing import cast

LONGEST_MESSAGE = 600  # characters


class InputError(ValueError):
    """Something that the caller can mend. The message names the cause, and is never long."""

    def __init__(self, message: str, option: str | None = None) -> None:
        self.option = option  # whose value is wrong, if it is as simple as that
        if len(message) > LONGEST_MESSAGE:
            half = LONGEST_MESSAGE // 2
            message = f"{message[: half - 3]} … {message[-half:]}"
        super().__init__(message)


class GpuUnavailableError(InputError):
    """A shared host will not lend a GPU for this request now."""


class ContextFullError(InputError):
    """The prompt leaves the answer no room."""


class QueueFullError(InputError):
    """A server has too many requests waiting to take another."""


class _ShortRepr(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        return repr(x) if x.bit_length() <= 128 else f"a number of {x.bit_length():,} bits"


quoted = _ShortRepr(maxlevel=2, maxlist=4, maxstring=60, maxother=60).repr  # of any size of value


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def describe_number(kind: type[float], least: float, most: float = math.inf) -> str:
    noun = "a whole number" if kind is int else "a number"
    return f"{noun} of at least {least}" if most == math.inf else f"{noun} from {least} to {most}"


def check_number(
    name: str, value: object, kind: type[float], least: float, most: float = math.inf
) -> None:
    """Refuse anything but a finite number of this kind, from `least` to `most`."""
    fits = isinstance(value, Integral if kind is int else Real) and not isinstance(value, bool)
    if not (fits and least <= cast(float, value) <= most and value != math.inf):
        wanted = describe_number(kind, least, most)
        raise InputError(f"{name} must be {wanted}, not {quoted(value)}.", name)
