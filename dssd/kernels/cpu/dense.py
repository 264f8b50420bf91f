"""The steps that treat each row by itself: lookups, the norm and linear layers.

Rows of activations are padded with zeros to whole strips, so no loop needs a remainder.
"""

import numpy as np

from dssd.kernels.cpu.simd import LANES, exp, floats, fma, kernel, lane_sum, load, splat, store
from dssd.kernels.cpu.step import Step
from dssd.kernels.cpu.tile import ITEM_BYTES, PANEL, STRIP, multiply, widen_line

VECTOR = 4 * LANES  # in bytes


@kernel
def embed(step: Step, row: int, token: int, scratch: int) -> None:
    line_bytes = PANEL * ITEM_BYTES[step.kind]
    panel = step.data + token // PANEL * step.width * line_bytes
    out = floats(step.out + row * step.out_stride)
    for i in range(step.width):
        widen_line(step.kind, panel + i * line_bytes, scratch)
        out[i] = floats(scratch)[token % PANEL]


@kernel
def copy(target: int, source: int, width: int) -> None:
    for i in range(width):
        floats(target)[i] = floats(source)[i]


@kernel
def norm(step: Step, row: int) -> None:
    x, out = step.x + row * step.x_stride, step.out + row * step.out_stride
    squares = splat(0.0)
    for at in range(0, 4 * step.width, VECTOR):
        squares = fma(load(x + at), load(x + at), squares)
    factor = splat(1.0 / np.sqrt(lane_sum(squares) / step.width + step.eps))
    for at in range(0, 4 * step.width, VECTOR):
        store(out + at, load(x + at) * factor * load(step.data + at))


@kernel
def strip_address(step: Step, strip: int) -> int:
    return step.data + strip * step.width * STRIP * ITEM_BYTES[step.kind]


@kernel
def linear(step: Step, rows: int, strip: int, ahead: int, scratch: int) -> None:
    """One strip of outputs for all rows. A gated strip is a panel of gates, then one of values."""
    w, w_stride = strip_address(step, strip), step.width * PANEL * ITEM_BYTES[step.kind]
    line = 4 * STRIP
    multiply(
        step.kind, rows, step.x, step.x_stride, w, w_stride, step.width, scratch, line, 0, ahead
    )
    written = line // 2 if step.gated else line
    for row in range(rows):
        sums = scratch + row * line
        for at in range(0, line, VECTOR):
            if step.scale:
                store(sums + at, load(sums + at) * load(step.scale + strip * line + at))
            if step.bias:
                store(sums + at, load(sums + at) + load(step.bias + strip * line + at))
        place = row * step.out_stride + strip * written
        for at in range(0, written, VECTOR):
            value = load(sums + at)
            if step.gated:
                value = value / (splat(1.0) + exp(splat(0.0) - value)) * load(sums + written + at)
            if step.residual:
                value = value + load(step.residual + place + at)
            store(step.out + place + at, value)
