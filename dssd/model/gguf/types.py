"""Turns the bytes of GGUF's tensor types into weights. To add an integer type, add a decoder."""

from collections.abc import Callable
from typing import Any

import gguf
import numpy as np
import torch
from numpy.typing import NDArray

from dssd.kernels.blocks import BlockFormat, Blocks

Bytes = NDArray[Any]  # of uint8
Decoded = tuple[
    Bytes, NDArray[np.floating], NDArray[np.floating] | None
]  # values, scales, minimums

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def _half(raw: Bytes, at: int) -> NDArray[np.float16]:
    return raw[:, at : at + 2].view(np.float16)


def _fields(raw: Bytes, width: int, bits: int) -> Bytes:
    """Runs of `width` bytes give their lowest `bits`, then their next, and so on."""
    runs = raw.reshape(len(raw), -1, 1, width)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return (runs >> shifts & (1 << bits) - 1).reshape(len(raw), -1)


def _legacy(minimum: bool, fifth_bit: bool) -> Callable[[Bytes], Decoded]:
    def decode(raw: Bytes) -> Decoded:
        values = _fields(raw[:, -16:], 16, 4)
        if fifth_bit:
            values |= np.unpackbits(raw[:, -20:-16], axis=1, bitorder="little") << 4
        return values, _half(raw, 0), -_half(raw, 2) if minimum else None

    return decode


def _k(raw: Bytes) -> Decoded:
    """Q4_K and Q5_K: eight groups, whose scales and minimums have 6 bits and share two factors."""
    first, second, last = raw[:, 4:8], raw[:, 8:12], raw[:, 12:16]
    scales = np.hstack([first & 63, last & 15 | first >> 6 << 4]).astype(np.float32)
    minimums = np.hstack([second & 63, last >> 4 | second >> 6 << 4]).astype(np.float32)
    values = _fields(raw[:, -128:], 32, 4)
    if raw.shape[1] > 144:
        values |= _fields(raw[:, 16:48], 32, 1) << 4
    return values, scales * _half(raw, 0), minimums * _half(raw, 2)


def _q6_k(raw: Bytes) -> Decoded:
    values = _fields(raw[:, :128], 64, 4) | _fields(raw[:, 128:192], 32, 2) << 4
    return values, raw[:, 192:208].view(np.int8).astype(np.float32) * _half(raw, 208), None


DECODERS: dict[str, tuple[BlockFormat, Callable[[Bytes], Decoded]]] = {
    "Q8_0": (BlockFormat(8), lambda raw: (raw[:, 2:] ^ 0x80, _half(raw, 0), None)),
    "Q4_0": (BlockFormat(4), _legacy(minimum=False, fifth_bit=False)),
    "Q4_1": (BlockFormat(4, minimum=True), _legacy(minimum=True, fifth_bit=False)),
    "Q5_0": (BlockFormat(5), _legacy(minimum=False, fifth_bit=True)),
    "Q5_1": (BlockFormat(5, minimum=True), _legacy(minimum=True, fifth_bit=True)),
    "Q4_K": (BlockFormat(4, minimum=True), _k),
    "Q5_K": (BlockFormat(5, minimum=True), _k),
    "Q6_K": (BlockFormat(6, group=16), _q6_k),
}


def bits_per_weight(type_: str) -> float:
    """Once it is loaded. Other types are expanded to float16."""
    if type_ in DECODERS:
        return DECODERS[type_][0].bits_per_weight
    return 8 * FLOATS.get(type_, torch.float16).itemsize


def can_decode(type_: str) -> bool:
    kind = gguf.GGMLQuantizationType[type_]
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True


def decode(type_: str, raw: Bytes) -> torch.Tensor | Blocks:
    """raw: [outputs, bytes]. A scale that is a product of two is rounded to float16."""
    kind = gguf.GGMLQuantizationType[type_]
    if type_ in FLOATS:
        return torch.from_numpy(raw).view(FLOATS[type_])
    if type_ not in DECODERS:
        return torch.from_numpy(gguf.dequantize(raw, kind)).half()
    format_, decoder = DECODERS[type_]
    values, *factors = decoder(raw.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1]))
    scales, minimums = (
        x if x is None else x.astype(np.float16).reshape(len(raw), -1) for x in factors
    )
    assert scales is not None
    return Blocks(format_, values.reshape(len(raw), -1), scales, minimums)


def encode(type_: str, weight: torch.Tensor) -> Bytes:
    """As llama.cpp rounds. Only some types can be written."""
    kind = gguf.GGMLQuantizationType[type_]
    return np.concatenate([gguf.quantize(part.float().numpy(), kind) for part in weight.split(256)])
