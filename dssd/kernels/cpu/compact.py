"""bfloat16 weights in 12 bits each, with none changed.

A bfloat16 has a sign, 8 bits of exponent and 7 of mantissa. But nearly all of one output's weights
have exponents within a window of 16. So a weight keeps 4 bits of exponent, and its output a power
of two as a scale. The few outside the window, such as zeros, are exceptions: they are stored as the
window's least value, and a list then takes that away again and adds the true one.

Three 16-bit words hold four consecutive weights of an output. The fourth fills the others' gaps:

    s EEEE eeee mmmmmmm      s MMMM eeee mmmmmmm      s SMMM eeee mmmmmmm
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dssd.compiling import cached_jit
from dssd.kernels.cpu.simd import LANES, WORDS

GROUP, WORDS_PER_GROUP = 4, 3  # weights, and the words that hold them
KEPT, FIXED = 0x87FF, 0x3800  # a weight's own bits, and what the rest of its exponent always is
# For each word: the fourth weight's bits that it holds, and how far to the left they have moved.
FOURTH = (((0x0780, 4),), ((0x0078, 8),), ((0x0007, 11), (0x8000, -1)))
MOST_EXCEPTIONS = 1e-3  # of the weights. More would cost what the smaller size gains.
WINDOW, OUTLIER = 16 << 7, 9  # an outlier's exponent is this far above the mean
TERM = np.dtype([("output", np.int32), ("input", np.int32), ("value", np.float32)])


class Compact(NamedTuple):
    words: NDArray[np.uint16]  # [outputs, inputs * 3 / 4]
    scales: NDArray[np.float32]  # [outputs]
    terms: NDArray[Any]  # of TERM, in order of output: two for each exception


def _floats(bits: NDArray[Any]) -> NDArray[np.float32]:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def compact(bits: NDArray[np.uint16]) -> Compact | None:
    """Of bfloat16 bits [outputs, inputs]. None if they would not gain."""
    outputs, inputs = bits.shape
    if inputs % GROUP:
        return None
    words = np.empty((outputs, inputs // GROUP * WORDS_PER_GROUP), np.uint16)
    least, odd = np.empty(outputs, np.uint16), np.empty(int(MOST_EXCEPTIONS * bits.size), np.int64)
    if (count := _pack(bits, words, least, odd)) < 0:
        return None
    places = np.divmod(odd[:count], inputs)
    terms = np.empty((len(places[0]), 2), TERM)
    terms["output"], terms["input"] = (each[:, None] for each in places)
    terms["value"] = np.stack([-_floats(least[places[0]]), _floats(bits[places])], axis=1)
    scales = _floats(least) / _floats(np.array(FIXED))
    return Compact(words, scales, terms.ravel())


@cached_jit(nogil=True)
def _pack(bits: NDArray[Any], words: NDArray[Any], least: NDArray[Any], odd: NDArray[Any]) -> int:
    """Fill in the words, the least value of each window, and the places of the exceptions.
    Returns their number, or -1 if `odd` has no room for them."""
    inputs, count = bits.shape[1], 0
    codes = np.empty(inputs, np.uint16)
    for output in range(len(bits)):
        own, packed, peak, total = bits[output], words[output], np.uint16(0), np.uint32(0)
        for i in range(inputs):
            size = np.uint16(own[i] & 0x7FFF)
            peak, total = max(peak, size), np.uint32(total + size)
        # A window ends at the largest weight, unless that is an outlier. Zeros alone need none.
        top = min(np.int64(peak) >> 7, (np.int64(total) // inputs >> 7) + OUTLIER)
        least[output] = low = np.uint16(max(16, min(top, 254)) - 15 << 7 if peak else 0)
        highest = np.uint16(0)
        for i in range(inputs):
            codes[i] = np.uint16((own[i] & 0x7FFF) - low)  # those below the window wrap around
            highest = max(highest, codes[i])
        for i in range(inputs if highest >= WINDOW else 0):
            if codes[i] >= WINDOW:
                if count == len(odd):
                    return -1
                odd[count], codes[i], count = output * inputs + i, own[i] & 0x8000, count + 1
        for i in range(inputs):
            codes[i] ^= own[i] & 0x8000
        for group in range(inputs // GROUP):
            at, fourth = GROUP * group, codes[GROUP * group + 3]
            packed[3 * group] = codes[at] | (fourth & 0x0780) << 4
            packed[3 * group + 1] = codes[at + 1] | (fourth & 0x0078) << 8
            packed[3 * group + 2] = codes[at + 2] | (fourth & 0x0007) << 11 | (fourth & 0x8000) >> 1
    return count


def emit_unpack(b: Any, lines: Iterator[Any]) -> Iterator[Any]:
    """From three lines of words, four of bfloat16 weights that still lack their scale."""

    def twice(half: int) -> Any:
        return WORDS([np.uint32(half * 0x10001).view(np.int32).item()] * LANES)

    fourth = twice(FIXED)
    for line, parts in zip(lines, FOURTH, strict=True):
        for mask, shift in parts:
            moved = (b.lshr if shift > 0 else b.shl)(line, WORDS([abs(shift)] * LANES))
            fourth = b.or_(fourth, b.and_(moved, twice(mask)))
        yield b.or_(b.and_(line, twice(KEPT)), twice(FIXED))
    yield fourth
