import re
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dssd.kernels import cpu
from dssd.kernels.blocks import Stacked
from dssd.kernels.layout import chain
from dssd.kernels.protocol import Linear
from dssd.model.gguf.types import DECODERS, decode
from tests.kernels.test_cpu import REFERENCE, table_of

FACTORS = {"Q4_1": [0, 2], "Q5_1": [0, 2], "Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208]}


def random_bytes(type_, outputs, inputs, seed=0):
    """Any bits at all, but for float16 factors of a usual size."""
    rng, (size, length) = (
        np.random.default_rng(seed),
        gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_]],
    )
    raw = rng.integers(0, 256, (outputs * inputs // size, length), np.uint8)
    for at in FACTORS.get(type_, [0]):
        scales = rng.uniform(-1, 1, (len(raw), 1)) * (1e-4 if "K" in type_ else 2e-3)
        raw[:, at : at + 2] = scales.astype(np.float16).view(np.uint8)
    return raw.reshape(outputs, -1)


def exactly_roundable(rows, inputs):
    """Each block is whole numbers up to 127 times a power of two, so rounding loses nothing."""
    x = torch.randint(-127, 128, (rows, inputs // 32, 32)).float()
    x[..., 5] = 127
    return (x * 2.0 ** torch.randint(-9, -5, (rows, inputs // 32, 1))).flatten(1)


@pytest.mark.parametrize("type_", DECODERS)
def test_each_type_has_the_weights_that_gguf_gives(type_):
    raw = random_bytes(type_, 7, 512)
    expected = gguf.dequantize(raw, gguf.GGMLQuantizationType[type_])
    tolerance = 1e-3 * np.abs(expected).max() if "K" in type_ else 1e-9
    np.testing.assert_allclose(decode(type_, raw).float(), expected, atol=tolerance, rtol=1e-6)


@given(
    types=st.lists(st.sampled_from(list(DECODERS)), min_size=1, max_size=3),
    rows=st.integers(1, 12),
    last=st.integers(1, 70),
    gated=st.booleans(),
)
def test_integer_tiles_match_the_reference_with_the_same_bits_for_any_rows(
    types, rows, last, gated
):
    torch.manual_seed(rows)
    sizes = [64] * (len(types) - 1) + [2 * last]
    parts = [
        decode(t, random_bytes(t, size, 512, last)) for t, size in zip(types, sizes, strict=True)
    ]
    weight = Stacked(tuple(parts)) if parts[1:] else parts[0]
    linear, x = (
        Linear(weight, torch.randn(len(weight)), activation="silu" if gated else None, gated=gated),
        exactly_roundable(rows, 512),
    )

    def program(kernels):
        matrix, xs = kernels.matrix(linear), table_of(kernels, x)
        return kernels.compile(lambda ops: [ops.linear(ops.load(xs), matrix)], rows)

    tuned, layout = program(cpu.CpuKernels()), chain([0] * rows, 0)
    together = tuned(layout)[0].copy()
    np.testing.assert_allclose(together, program(REFERENCE)(layout)[0], atol=3e-4, rtol=1e-4)
    for row in range(rows):
        np.testing.assert_array_equal(tuned(chain([0], row))[0][0], together[row])


@pytest.mark.parametrize("type_", DECODERS)
def test_rows_that_are_read_or_copied_match_the_reference(type_):
    weight, kernels = decode(type_, random_bytes(type_, 150, 256)), cpu.CpuKernels()
    source, target = kernels.matrix(Linear(weight)), kernels.matrix(Linear(weight[[0] * 90]))
    kernels.copy_rows(target, [77, 3], source, [9, 149])
    (found,) = kernels.compile(lambda ops: [ops.embed(target)], 3)(chain([3, 77, 4], 0))
    np.testing.assert_allclose(found, weight.float()[[149, 9, 0]], atol=1e-7)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_an_activation_that_is_not_finite_is_not_rounded_away(value):
    kernels, x = cpu.CpuKernels(), torch.ones(1, 64)
    x[0, 40] = value
    matrix, xs = (
        kernels.matrix(Linear(decode("Q8_0", random_bytes("Q8_0", 4, 64)))),
        table_of(kernels, x),
    )
    (found,) = kernels.compile(lambda ops: [ops.linear(ops.load(xs), matrix)], 1)(chain([0], 0))
    assert not np.isfinite(found).any()


BUILD = """
import sys, platform
machine, triple, processor, features = sys.argv[1:]
import llvmlite.binding as llvm, numba
from llvmlite import ir
numba.config.CPU_FEATURES, platform.machine = features, lambda: machine
from dssd.kernels.cpu import dot, simd
module = ir.Module()
function = ir.Function(module, ir.FunctionType(simd.WORDS, [dot.BYTES] * 2), "dot")
b, (w, x) = ir.IRBuilder(function.append_basic_block()), function.args
b.ret(b.add(*(dot.emit_dot(b, simd.WORDS(None), [w, x], [x, w], bits) for bits in (4, 8))))
llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
target = llvm.Target.from_triple(triple).create_target_machine(processor, features)
print(target.emit_assembly(llvm.parse_assembly(str(module))))
"""


@pytest.mark.parametrize(
    ("processor", "features", "instruction"),
    [
        ("znver4", "+avx512f,+avx512bw,+avx512vnni", r"vpdpbusd.*zmm"),
        ("skylake-avx512", "+avx512f,+avx512bw", r"vpmaddubsw.*zmm"),
        ("alderlake", "+avx2,+fma,+f16c,+avxvnni", r"vpdpbusd.*ymm"),
        ("neoverse-n1", "+neon,+dotprod", r"sdot"),
    ],
)
@pytest.mark.slow
def test_each_processors_dot_product_compiles_to_its_instruction(processor, features, instruction):
    machine = "aarch64" if "neon" in features else "x86_64"
    command = [sys.executable, "-c", BUILD, machine, f"{machine}-linux-gnu", processor, features]
    assert re.search(instruction, subprocess.check_output(command, text=True))
