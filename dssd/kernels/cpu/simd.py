"""Explicit vectors, raw addresses and atomics for Numba.

Numba's own vectoriser may not reorder a sum, and with `fastmath` it may reorder it differently
from one loop to the next. With explicit vectors, the order of every sum is the one written down.
"""

import operator
import os
import platform
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen
from numba.extending import intrinsic, models, overload, register_model

# Floats in a vector, and vector registers. NEON's 32 registers of 4 are used as 16 pairs.
SHAPES = {"avx512": (16, 32), "avx2": (8, 16), "neon": (8, 16), "sse": (4, 16)}


_CHOSEN = numba.config.CPU_FEATURES
FEATURES = set((codegen.get_host_cpu_features() if _CHOSEN is None else _CHOSEN).split(","))


def _instruction_set() -> str:
    if platform.machine().lower() in ("arm64", "aarch64"):
        return "neon"
    if "+avx512f" in FEATURES:
        return "avx512"
    return "avx2" if {"+avx2", "+fma", "+f16c"} <= FEATURES else "sse"


INSTRUCTION_SET = _instruction_set()
# LLVM can build any shape for any processor, which lets one machine test them all.
LANES, REGISTERS = SHAPES[os.environ.get("DSSD_VECTOR_SHAPE", INSTRUCTION_SET)]

I32, I64, F32 = ir.IntType(32), ir.IntType(64), ir.FloatType()
FLOATS, WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)

kernel: Callable[[Callable[..., Any]], Any] = numba.njit(
    error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False
)


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Vector")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


vector, address, scalar = VectorType(), types.int64, types.float32


def primitive(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *values)`, which writes LLVM instructions, callable from kernels."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, given: Any, packed: Any) -> Any:
            unpacked = cgutils.unpack_tuple(builder, packed[0])
            values = zip(unpacked, given.args[0], signature.args, strict=True)
            result = emit(builder, *(context.cast(builder, *value) for value in values))
            return context.get_dummy_value() if signature.return_type == types.void else result

        def typed(_context: Any, *given: Any) -> Any:
            return signature.return_type(types.StarArgTuple.from_types(given)), generate

        return intrinsic(typed)

    return decorate


def call(b: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return b.call(cgutils.get_or_insert_function(b.module, kind, name), values)


def emit_load(b: Any, at: Any, kind: Any = FLOATS) -> Any:
    return b.load(b.inttoptr(at, kind.as_pointer()), align=1)


def emit_store(b: Any, at: Any, value: Any) -> None:
    b.store(value, b.inttoptr(at, value.type.as_pointer()), align=1)


def emit_prefetch(b: Any, at: Any, level: int) -> None:
    """Ask for an address in the cache of this level. It need not be valid."""
    hint = b.inttoptr(at, ir.IntType(8).as_pointer())
    call(b, "llvm.prefetch.p0", ir.VoidType(), hint, I32(0), I32(4 - level), I32(1))


def emit_splat(b: Any, value: Any) -> Any:
    first = b.insert_element(FLOATS(None), value, I32(0))
    return b.shuffle_vector(first, FLOATS(None), WORDS(None))


def emit_fma(b: Any, x: Any, y: Any, z: Any) -> Any:
    if INSTRUCTION_SET == "sse":
        return b.fadd(b.fmul(x, y), z)
    return call(b, f"llvm.fma.v{LANES}f32", FLOATS, x, y, z)


def _emit_max(b: Any, x: Any, y: Any) -> Any:
    return b.select(b.fcmp_ordered(">", x, y), x, y)


def _across_lanes(combine: Callable[..., Any]) -> Any:
    def emit(b: Any, x: Any) -> Any:
        for level in range(LANES.bit_length() - 1):
            partners = WORDS([lane ^ (1 << level) for lane in range(LANES)])
            x = combine(b, x, b.shuffle_vector(x, x, partners))
        return b.extract_element(x, I32(0))

    return primitive(scalar(vector))(emit)


def _define_operator(symbol: Any, emit: Callable[..., Any]) -> None:
    apply = primitive(vector(vector, vector))(emit)
    overload(symbol)(lambda x, y: (lambda x, y: apply(x, y)) if x == y == vector else None)


load = primitive(vector(address))(emit_load)
store = primitive(types.void(address, vector))(emit_store)
splat = primitive(vector(scalar))(emit_splat)
fma = primitive(vector(vector, vector, vector))(emit_fma)
maximum = primitive(vector(vector, vector))(_emit_max)
lane_sum = _across_lanes(ir.IRBuilder.fadd)
lane_max = _across_lanes(_emit_max)
_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)


@primitive(types.CPointer(scalar)(address))
def floats(b: Any, at: Any) -> Any:
    return b.inttoptr(at, F32.as_pointer())


@primitive(types.void(address))
def prefetch(b: Any, at: Any) -> None:
    emit_prefetch(b, at, level=2)


@primitive(types.CPointer(types.int32)(address))
def words(b: Any, at: Any) -> Any:
    return b.inttoptr(at, I32.as_pointer())


@primitive(types.CPointer(types.int64)(address))
def integers(b: Any, at: Any) -> Any:
    return b.inttoptr(at, I64.as_pointer())


@primitive(types.void(address, types.int64, scalar))
def put(b: Any, at: Any, size: Any, value: Any) -> None:
    """Store one number as a float of `size` bytes."""
    if INSTRUCTION_SET == "sse":  # which has no float16
        return emit_store(b, at, value)
    with b.if_else(b.icmp_signed("==", size, I64(2))) as (half, whole):
        with half:
            emit_store(b, at, b.fptrunc(value, ir.HalfType()))
        with whole:
            emit_store(b, at, value)
    return None


@primitive(vector(vector))
def exp(b: Any, x: Any) -> Any:
    """e ** x as 2 ** n * e ** r, to about one unit in the last place. It is 0 below -64.

    That is far too small to change a sum, and stopping there keeps out slow denormal numbers.
    """

    def constant(value: float) -> Any:
        return FLOATS([float(np.float32(value))] * LANES)

    tiny = b.fcmp_ordered("<", x, constant(-64))
    x = b.select(b.fcmp_ordered(">", x, constant(64)), constant(64), _emit_max(b, constant(-64), x))
    shift = constant(1.5 * 2**23)  # adding it leaves the nearest integer in the lowest bits
    shifted = emit_fma(b, x, constant(1 / np.log(2)), shift)
    n = b.fsub(shifted, shift)
    r = emit_fma(b, n, constant(-355 / 512), x)  # log 2 in two parts, the first exact
    r = emit_fma(b, n, constant(355 / 512 - np.log(2)), r)
    series = constant(1 / 5040)
    for factorial in (720, 120, 24, 6, 2, 1, 1):
        series = emit_fma(b, series, r, constant(1 / factorial))
    exponent = b.add(b.bitcast(shifted, WORDS), WORDS([127] * LANES))
    power = b.bitcast(b.shl(exponent, WORDS([23] * LANES)), FLOATS)
    return b.select(tiny, constant(0), b.fmul(series, power))


@primitive(types.int64(address, types.int64))
def atomic_add(b: Any, at: Any, amount: Any) -> Any:
    """Add to the int64 at an address, and return what it held."""
    return b.atomic_rmw("add", b.inttoptr(at, I64.as_pointer()), amount, "acq_rel")


@primitive(types.int64(address))
def atomic_load(b: Any, at: Any) -> Any:
    return b.load_atomic(b.inttoptr(at, I64.as_pointer()), "acquire", 8)


@primitive(types.void())
def pause(b: Any) -> None:
    """Tell the processor that this is a waiting loop."""
    if INSTRUCTION_SET == "neon":
        call(b, "llvm.aarch64.hint", ir.VoidType(), I32(1))
    else:
        call(b, "llvm.x86.sse2.pause", ir.VoidType())
