"""Each processor's way to multiply bytes, and to add up their products in fours.

A lane of a vector holds four weights of one output, and is multiplied by four activations. The sums
are exact integers, so every way gives the same ones.
"""

import os
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from llvmlite import ir

from dssd.kernels.cpu.simd import FEATURES, I32, INSTRUCTION_SET, LANES, WORDS, call

I8, I16 = ir.IntType(8), ir.IntType(16)
BYTES = ir.VectorType(I8, 4 * LANES)


def _method() -> str:
    if INSTRUCTION_SET == "neon":
        return "sdot" if "+dotprod" in FEATURES else "portable"
    if "+avx512vnni" in FEATURES or "+avxvnni" in FEATURES:
        return "vnni"
    return "portable" if INSTRUCTION_SET == "sse" else "maddubs"


# "portable" takes its operands as VNNI does, which lets any machine test the code around VNNI.
METHOD = os.environ.get("DSSD_INTEGER_DOT", _method())
# Whether weights of 8 bits are given as signed. Narrower ones are always unsigned.
SIGNED_BYTES = METHOD in ("maddubs", "sdot")
_WIDE = "+avx512vnni" if METHOD == "vnni" else "+avx512bw"
BITS = 128 if METHOD == "sdot" else 512 if LANES == 16 and _WIDE in FEATURES else 256  # a register


def _in_registers(b: Any, emit: Callable[..., Any], *vectors: Any) -> Any:
    """Apply an instruction to vectors that may be wider than its registers."""
    count = 32 * LANES // BITS

    def part(vector: Any, index: int) -> Any:
        size = vector.type.count // count
        places = ir.VectorType(I32, size)(list(range(index * size, (index + 1) * size)))
        return b.shuffle_vector(vector, vector, places)

    results = [emit(*(part(vector, index) for vector in vectors)) for index in range(count)]
    while len(results) > 1:
        size = 2 * results[0].type.count
        both = ir.VectorType(I32, size)(list(range(size)))
        results = [
            b.shuffle_vector(*results[at : at + 2], both) for at in range(0, len(results), 2)
        ]
    return results[0]


def _maddubs(b: Any, weights: Sequence[Any], xs: Sequence[Any], bits: int) -> Any:
    """Products are added in pairs to 16 bits, and on in 16 bits for as long as that is safe."""
    names = {
        256: ("avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
        512: ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
    }
    pairs, fours = (f"llvm.x86.{name}" for name in names[BITS])
    shorts, words = ir.VectorType(I16, BITS // 16), ir.VectorType(I32, BITS // 32)
    if bits == 8:  # unsigned, they would overflow a pair. So their signs move to the activations.

        def sign(x: Any, w: Any) -> Any:
            if BITS == 512:  # which has masks in place of that instruction
                return b.select(b.icmp_signed("<", w, w.type(None)), b.neg(x), x)
            return call(b, "llvm.x86.avx2.psign.b", x.type, x, w)

        xs = [_in_registers(b, sign, x, w) for x, w in zip(xs, weights, strict=True)]
        weights = [call(b, f"llvm.abs.v{4 * LANES}i8", BYTES, w, ir.IntType(1)(0)) for w in weights]
    products = [
        _in_registers(b, lambda w, x: call(b, pairs, shorts, w, x), w, x)
        for w, x in zip(weights, xs, strict=True)
    ]
    safe, ones, sums = max(1, 128 >> bits), shorts([1] * shorts.count), []
    for at in range(0, len(products), safe):
        added = reduce(b.add, products[at : at + safe])
        sums.append(_in_registers(b, lambda each: call(b, fours, words, each, ones), added))
    return reduce(b.add, sums)


def _portable(b: Any, total: Any, weights: Any, x: Any) -> Any:
    wide = ir.VectorType(I32, 4 * LANES)
    products = b.mul(b.zext(weights, wide), b.sext(x, wide))
    for offset in range(4):
        places = WORDS(list(range(offset, 4 * LANES, 4)))
        total = b.add(total, b.shuffle_vector(products, products, places))
    return total


def emit_dot(b: Any, total: Any, weights: Sequence[Any], xs: Sequence[Any], bits: int) -> Any:
    """For each lane, the total plus all its weights times its activations, as int32."""
    if METHOD == "maddubs":
        return b.add(total, _maddubs(b, weights, xs, bits))
    name = (
        "llvm.aarch64.neon.sdot.v4i32.v16i8"
        if METHOD == "sdot"
        else f"llvm.x86.avx512.vpdpbusd.{BITS}"
    )
    for w, x in zip(weights, xs, strict=True):
        if METHOD == "portable":
            total = _portable(b, total, w, x)
        else:
            total = _in_registers(
                b, lambda *parts: call(b, name, parts[0].type, *parts), total, w, x
            )
    return total
