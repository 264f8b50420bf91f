"""The steps that treat each row by itself: lookups, the norm and linear layers.

Rows of activations are padded with zeros to whole strips, so no loop needs a remainder.
"""

from typing import Any

import numpy as np

from dssd.kernels.blocks import BLOCK
from dssd.kernels.cpu.block_tile import ROUNDED_BYTES, multiply_blocks, read_row, round_block
from dssd.kernels.cpu.compact import TERM
from dssd.kernels.cpu.simd import (
    LANES,
    exp,
    floats,
    fma,
    integers,
    kernel,
    lane_sum,
    load,
    maximum,
    prefetch,
    splat,
    store,
    words,
)
from dssd.kernels.cpu.step import GELU, GELU_TANH, Step
from dssd.kernels.cpu.tile import AFRESH, COMPACT, PANEL, PANEL_BYTES, STRIP, multiply, widen_line

VECTOR, TERM_BYTES = 4 * LANES, TERM.itemsize  # in bytes
FLOAT_KINDS = len(PANEL_BYTES)  # later kinds are integer blocks


@kernel
def strip_address(step: Step, strip: int) -> int:
    return integers(step.data)[2 * strip]


@kernel
def _kind(step: Step, strip: int) -> int:
    return integers(step.data)[2 * strip + 1]


@kernel
def _put(step: Step, place: int, value: Any) -> None:
    """Write a vector of the step's output, with any residual added."""
    if step.residual:
        value = value + load(step.residual + place)
    store(step.out + place, value)


@kernel
def _activate(kind: int, x: Any) -> Any:
    zero, one = splat(0.0), splat(1.0)
    if kind == GELU:  # with the normal tail of Abramowitz and Stegun 26.2.17, good to 7.5e-8
        size = maximum(x, zero - x)
        t, series = one / fma(size, splat(0.2316419), one), zero
        for coefficient in (1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.319381530):
            series = (series + splat(coefficient)) * t
        tail = series * exp(x * x * splat(-0.5)) * splat(1 / np.sqrt(2 * np.pi))
        return maximum(zero, x) - size * tail
    steepened = x
    if kind == GELU_TANH:  # (1 + tanh u) / 2 is the sigmoid of 2u
        steepened = x * fma(x * x, splat(0.044715), one) * splat(np.sqrt(8 / np.pi))
    return x / (one + exp(zero - steepened))


@kernel
def _normalise(step: Step, row: int) -> None:
    x, end, mean = step.x + row * step.x_stride, 4 * step.width, np.float32(0)
    if step.centred:
        total = splat(0.0)
        for at in range(0, end, VECTOR):
            total = total + load(x + at)
        mean = np.float32(lane_sum(total) / step.width)
    squares = splat(0.0)
    for at in range(0, end, VECTOR):
        squares = fma(load(x + at) - splat(mean), load(x + at) - splat(mean), squares)
    padding = -step.width % LANES * np.float64(mean) ** 2
    factor = splat(1.0 / np.sqrt((lane_sum(squares) - padding) / step.width + step.eps))
    for at in range(0, end, VECTOR):
        value = (load(x + at) - splat(mean)) * factor * load(step.data + at)
        if step.bias:
            value = value + load(step.bias + at)
        _put(step, row * step.out_stride + at, value)


@kernel
def embed(step: Step, row: int, token: int, scratch: int) -> None:
    w, kind = strip_address(step, token // STRIP), _kind(step, token // STRIP)
    out = step.out + row * step.out_stride
    if kind >= FLOAT_KINDS:
        read_row(kind, w, token % STRIP, step.width, out)
    else:
        line_bytes = PANEL_BYTES[kind]
        panel = w + token % STRIP // PANEL * step.width * line_bytes
        for i in range(step.width):
            widen_line(kind, panel + i * line_bytes, scratch)
            floats(out)[i] = floats(scratch)[token % PANEL]
    for at in range(0, 4 * step.width, VECTOR):
        _put(step, row * step.out_stride + at, load(out + at) * splat(step.factor))


@kernel
def copy(target: int, source: int, width: int) -> None:
    for i in range(width):
        floats(target)[i] = floats(source)[i]


@kernel
def prepare(step: Step, row: int) -> None:
    """Normalise a row if the step has a norm, and round it if integer blocks are to read it."""
    x = step.x + row * step.x_stride
    if step.data:
        _normalise(step, row)
        x = step.out + row * step.out_stride
    if step.rounded:
        rounded = step.rounded + row * step.rounded_stride
        for block in range(step.width // BLOCK):
            round_block(x + 4 * BLOCK * block, rounded + ROUNDED_BYTES * block)


@kernel
def _finish_compact(step: Step, rows: int, scales: int, sums: int) -> None:
    """After a compact strip's panels come its scales, and its exceptions' count and terms."""
    line = 4 * STRIP
    for row in range(rows):
        own, x = sums + row * line, floats(step.x + row * step.x_stride)
        for at in range(0, line, VECTOR):
            store(own + at, load(own + at) * load(scales + at))
        for index in range(words(scales + line)[0]):
            term = scales + line + 4 + index * TERM_BYTES
            floats(own)[words(term)[0]] += x[words(term)[1]] * floats(term)[2]


@kernel
def linear(step: Step, rows: int, strip: int, ahead: int, scratch: int) -> None:
    """One strip of outputs for all rows. A gated strip is a panel of gates, then one of values."""
    w, kind, width, line = strip_address(step, strip), _kind(step, strip), step.width, 4 * STRIP
    if kind >= FLOAT_KINDS:
        multiply_blocks(kind, rows, step.rounded, step.rounded_stride, w, width, scratch, ahead)
    else:
        w_stride = width * PANEL_BYTES[kind]
        after = w + 2 * w_stride
        for at in range(0, 2 * line * (kind == COMPACT), 64):
            prefetch(after + at)
        multiply(
            kind, rows, step.x, step.x_stride, w, w_stride, width, scratch, line, AFRESH, ahead
        )
        if kind == COMPACT:
            _finish_compact(step, rows, after, scratch)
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
            if step.activation:
                value = _activate(step.activation, value)
            if step.gated:
                value = value * load(sums + written + at)
            _put(step, place + at, value)
