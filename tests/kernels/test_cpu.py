import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dssd.kernels import choose_kernels, cpu
from dssd.kernels.layout import branches, chain, in_place
from dssd.kernels.protocol import Attention, Linear, Norm, Rope

REFERENCE = choose_kernels("cpu", "reference")


def table_of(kernels, x):
    table = kernels.table(*x.shape)
    torch.as_tensor(table).copy_(x)
    return table


@given(
    rows=st.integers(1, 20),
    inputs=st.integers(1, 150),
    outputs=st.integers(1, 150),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.int8]),
    flags=st.tuples(*[st.booleans()] * 6),
    activation=st.sampled_from([None, "silu", "gelu", "gelu_tanh"]),
)
def test_linear_of_any_size_and_type_matches_the_reference(
    rows, inputs, outputs, dtype, flags, activation
):
    gated, biased, normed, added, centred, normed_after = flags
    torch.manual_seed(rows)
    weight = torch.randn(outputs * (1 + gated), inputs) / inputs**0.5
    bias, norm = torch.randn(len(weight)), Norm(torch.randn(inputs))
    if centred and inputs > 2:  # with fewer, rounding decides the result
        norm = Norm(norm.weight, bias=torch.randn(inputs), centred=True)
    linear = Linear(
        weight if dtype == torch.int8 else weight.to(dtype),
        bias=bias if biased else None,
        norm=norm if normed else None,
        activation=activation,
        gated=gated,
        result_norm=Norm(torch.randn(outputs), eps=1.0) if normed_after else None,
    )
    linear = linear.quantized() if dtype == torch.int8 else linear
    x, residual = torch.randn(rows, inputs), torch.randn(rows, outputs)
    close = 0.1 if dtype == torch.int8 and inputs % 32 == 0 else 1e-4  # its input is rounded too

    def program(kernels):
        matrix, xs, more = kernels.matrix(linear), table_of(kernels, x), table_of(kernels, residual)
        return kernels.compile(
            lambda ops: [ops.linear(ops.load(xs), matrix, ops.load(more) if added else None)], rows
        )

    tuned, layout = program(cpu.CpuKernels()), chain([0] * rows, 0)
    together = tuned(layout)[0].copy()
    np.testing.assert_allclose(together, program(REFERENCE)(layout)[0], atol=close, rtol=close)
    for row in range(rows):
        np.testing.assert_array_equal(tuned(chain([0], row))[0][0], together[row])


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim"), [(1, 1, 2), (6, 2, 10), (7, 1, 64), (2, 2, 130)]
)
def test_attention_matches_the_reference_for_chains_trees_and_batches(heads, kv_heads, dim):
    torch.manual_seed(0)
    shape = Attention(heads, kv_heads, dim, Rope.usual(dim, 1e4))
    qkv = Linear(2 * torch.randn(200, (heads + 2 * kv_heads) * dim))
    layouts = [
        chain(range(126), 0),
        branches([1, 2, 3, 4], [[126], [126, 127], [126, 128], [126, 128, 129]], 126),
        in_place([5, 6, 7, 8], [126, 0, 1, 0], [0, 1, 1, 2]),
    ]

    def results(kernels):
        matrix, cache = kernels.matrix(qkv), kernels.cache(shape, 2, 131, sequences=3)
        program = kernels.compile(lambda ops: [ops.attend(ops.embed(matrix), cache, 1)], 126)
        return np.concatenate([program(layout)[0].copy() for layout in layouts])

    tuned = results(cpu.CpuKernels())
    np.testing.assert_allclose(tuned, results(REFERENCE), atol=1e-4)
    np.testing.assert_array_equal(tuned, results(cpu.CpuKernels(threads=1)))


@pytest.mark.parametrize(
    "layout", [chain([9], 0), chain([-1], 0), chain([0], 4), chain([0] * 3, 0)]
)
def test_a_layout_outside_the_buffers_is_refused(layout):
    kernels = cpu.CpuKernels()
    matrix, table = kernels.matrix(Linear(torch.ones(9, 3))), kernels.table(4, 3)
    program = kernels.compile(lambda ops: ops.store(table, ops.embed(matrix)) or [], 2)
    with pytest.raises(IndexError):
        program(layout)


def test_threads_follow_the_quota(monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # joblib weighs it with a container's quota
    assert cpu.CpuKernels().threads == 1


@pytest.mark.parametrize(
    ("processor", "tests"),
    [
        ({"DSSD_VECTOR_SHAPE": "avx512", "DSSD_INTEGER_DOT": "portable"}, "cpu compact blocks"),
        ({"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}, "cpu"),
    ],
    ids=["avx512 tiles and the code around vnni", "generic processor"],
)
@pytest.mark.slow
def test_other_processors_shapes_pass_the_same_checks(processor, tests):
    files = [__file__.replace("test_cpu", f"test_{name}") for name in tests.split()]
    command = [sys.executable, "-m", "pytest", "-qx", *files, "-k", "_the_reference or compact"]
    done = subprocess.run(command, env=os.environ | processor, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
