"""Picks exactly as the output matrix would, while reading about half as many bytes.

An 8-bit copy of the matrix scores every token. By Cauchy-Schwarz, a true logit is within
`|x| |w - w8| + |x - x8| |w8|` of its score, so few tokens can still be the pick:

    token    score    its logit is within
    "fox"     9.1        8.8 to 9.4
    "cat"     8.7        8.4 to 9.0        it may yet beat "fox"
    "the"     6.0        5.7 to 6.3        it cannot

Only the strips that hold such tokens are multiplied in full, with the whole matrix's own bits.

Where a few inputs dwarf the rest, as in GPT-2, the bounds rule out little. Screening then rests.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dssd.compiling import cached_jit
from dssd.kernels.blocks import BLOCK, BlockFormat, Blocks
from dssd.kernels.cpu.block_tile import ROUNDED_BYTES, SCALE
from dssd.kernels.cpu.program import RecordedProgram, Recorder, Value
from dssd.kernels.cpu.storage import HAS_FLOAT16, FloatStrips, PackedMatrix, Slabs
from dssd.kernels.cpu.tile import STRIP
from dssd.kernels.layout import Layout, chain
from dssd.kernels.protocol import Floats, Linear, Picker
from dssd.kernels.reference import histories, pick_on_host
from dssd.sampling import Sampler

FEWEST_WEIGHTS = 1 << 21  # a smaller matrix is read in less time than screening takes
USELESS = 0.3  # the share of strips left, lately, at which it costs more than it saves
REST = 500  # passes


def can_screen(matrix: PackedMatrix) -> bool:
    plain = matrix.scale is None and matrix.bias is None and not matrix.activation
    floats = [type(part) for part in matrix.parts] == [FloatStrips]
    large = matrix.outputs * matrix.inputs >= FEWEST_WEIGHTS and matrix.inputs % BLOCK == 0
    return plain and floats and large and HAS_FLOAT16


@cached_jit(fastmath={"reassoc"}, error_model="numpy")
def _round(weights: Floats, scales: Floats, values: NDArray[np.uint8], norms: Floats) -> None:
    """Fill in the values [outputs, inputs], and each output's `|w - w8|` and `|w8|`."""
    for output in range(len(weights)):
        error = size = np.float32(0)
        for block in range(scales.shape[1]):
            scale, at = scales[output, block], slice(block * BLOCK, (block + 1) * BLOCK)
            own, into = weights[output, at], values[output, at]
            for i in range(len(own)):
                value = min(max(np.rint(own[i] / scale), np.float32(-127)), np.float32(127))
                into[i], kept = np.int32(value) + 128, value * scale
                error, size = error + (own[i] - kept) ** 2, size + kept**2
        norms[output] = np.sqrt(error), np.sqrt(size)


class Screen:
    """A matrix's 8-bit copy, and for each output what `|x|` and `|x - x8|` are multiplied by."""

    def __init__(self, matrix: PackedMatrix, slabs: Slabs) -> None:
        (exact,), padded = matrix.parts, STRIP * len(matrix.strips)
        values, norms = (
            np.empty((padded, matrix.inputs), np.uint8),
            np.empty((padded, 2), np.float32),
        )
        scales = torch.empty(padded, matrix.inputs // BLOCK, dtype=torch.float16)
        for strip in range(len(matrix.strips)):
            weights, at = exact.rows(strip), slice(strip * STRIP, (strip + 1) * STRIP)
            peaks = weights.abs().unflatten(1, (-1, BLOCK)).amax(dim=2)
            scales[at] = (peaks / 127).clamp_min(2**-24)
            _round(weights.numpy(), scales[at].float().numpy(), values[at], norms[at])
        copy = Blocks(BlockFormat(8), values, scales.numpy())[: matrix.outputs]
        self.copy, (errors, sizes) = PackedMatrix(Linear(copy), slabs), norms[: matrix.outputs].T
        # A float32 sum of n terms is off by under n / 2**24 of their sizes. That goes for the
        # logit, the score and each norm here.
        slack = np.float32((matrix.inputs + 64) * 2**-22)
        self.errors, self.sizes = errors + slack * (errors + sizes), sizes * (1 + slack)
        self._left, self._resting = 0.0, 0

    def note(self, share: float) -> None:
        """A pick was left with this share of the strips."""
        self._left += (share - self._left) / 8
        if self._left > USELESS:
            self._left, self._resting = USELESS / 2, REST

    def rests(self) -> bool:
        """To be asked once for each pass."""
        self._resting -= (resting := self._resting > 0)
        return resting


@cached_jit()
def _bounds(
    scores: Floats, x: Floats, rounded: NDArray[Any], errors: Floats, sizes: Floats
) -> tuple[Floats, Floats, bool]:
    """The least and the most that each logit can be, and whether they are all finite."""
    whole, lost, bytes_ = 0.0, 0.0, rounded.view(np.int8)
    for i in range(len(x)):
        block = i // BLOCK * ROUNDED_BYTES
        kept = np.float64(rounded[(block + SCALE) // 4]) * bytes_[block + i % BLOCK]
        whole, lost = whole + np.float64(x[i]) ** 2, lost + (x[i] - kept) ** 2
    size, loss = np.float32(np.sqrt(whole)), np.float32(np.sqrt(lost))
    low, high, finite = np.empty_like(scores), np.empty_like(scores), True
    for token in range(len(scores)):
        radius = size * errors[token] + loss * sizes[token]
        low[token], high[token] = scores[token] - radius, scores[token] + radius
        finite &= abs(scores[token]) + size * sizes[token] < np.float32(1e37)
    return low, high, finite


def screened_picker(program: RecordedProgram, matrix: PackedMatrix, screen: Screen) -> Picker:
    """For a program that ends in this matrix."""
    whole = pick_on_host(program, matrix.outputs)

    def score(ops: Recorder) -> list[Value]:
        program.compute(ops)
        x = ops.steps.pop()["x"]  # what the matrix would have been given, after its norm
        return [ops.linear(x, screen.copy), x, ops.steps[-1]["rounded"]]

    scoring = program.sibling(score, program.max_rows)
    given, chosen = np.zeros((1, matrix.inputs), np.float32), matrix.selection()
    exact = program.sibling(lambda ops: [ops.linear(ops.load(given), chosen)], 1)
    first = chain([0], 0)

    def pick(sampler: Sampler, history: Sequence[int], *row: Floats) -> int:
        if (token := sampler.only_choice(history)) is not None:
            return token
        scores, given[0], rounded = row
        low, high, finite = _bounds(scores, given[0], rounded, screen.errors, screen.sizes)
        strips = np.arange(len(matrix.strips))
        if finite:
            strips = np.unique(sampler.contenders(low, high, history) // STRIP)
        screen.note(len(strips) / len(matrix.strips))
        chosen.strips[: len(strips)] = matrix.strips[strips]
        exact.end_after(len(strips))
        logits = np.full((len(matrix.strips), STRIP), -np.inf, np.float32)
        logits[strips] = exact(first)[0].reshape(-1, STRIP)[: len(strips)]
        return sampler.pick(logits.ravel()[: matrix.outputs], history)

    def run(
        layout: Layout,
        sampler: Sampler,
        text: Sequence[int],
        look: Callable[[Tensor], None] | None = None,
    ) -> Callable[[int], int]:
        if look or sampler.needs_every_logit or screen.rests():
            return whole(layout, sampler, text, look)
        results, history = scoring(layout), histories(layout, text)
        return lambda row: pick(sampler, history(row), *(each[row] for each in results))

    return run
