import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dssd.kernels import cpu
from dssd.kernels.cpu.tile import COMPACT, KINDS
from dssd.kernels.layout import chain
from dssd.kernels.protocol import Linear
from tests.kernels.test_cpu import table_of

pytestmark = pytest.mark.skipif(COMPACT not in KINDS, reason="these tiles keep 16 bits")
INPUTS = 192
SPECIAL = [0.0, -0.0, 2.0**-133, -(2.0**-127), 2.0**-126, 1e-9, -1e6, 3.38e38]


def usual(outputs, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(outputs, INPUTS, generator=generator)


def times(x, linear):
    """The products, and whether the weights were made compact."""
    kernels = cpu.CpuKernels()
    matrix, xs = kernels.matrix(linear), table_of(kernels, x)
    program = kernels.compile(lambda ops: [ops.linear(ops.load(xs), matrix)], len(x))
    return program(chain([0] * len(x), 0))[0], COMPACT in matrix.strips[:, 1]


@given(
    outputs=st.integers(120, 200),
    odd=st.lists(
        st.tuples(st.integers(0, 119), st.integers(0, INPUTS - 1), st.sampled_from(SPECIAL)),
        max_size=8,
    ),
)
def test_every_weight_comes_back_with_its_value(outputs, odd):
    sizes = 2.0 ** torch.linspace(-100, 120, outputs)[:, None]
    weight = (usual(outputs, outputs) * sizes).bfloat16()
    weight[-1] = 0
    for output, input_, value in odd:
        weight[output, input_] = value
    unpacked, compact = times(torch.eye(INPUTS), Linear(weight))
    assert compact
    np.testing.assert_array_equal(unpacked.T, weight.float())


def test_gates_keep_their_exceptions_and_a_row_its_bits():
    weight, x = (usual(2 * 75) / 14).bfloat16(), usual(29, seed=1)
    weight[[3, 40, 80, 149], [0, 5, 191, 7]] = torch.tensor([90.0, 0, -70, 60]).bfloat16()
    together, compact = times(x, linear := Linear(weight, activation="silu", gated=True))
    gate, up = (x @ weight.float().T).chunk(2, dim=1)
    assert compact
    np.testing.assert_allclose(together, gate * gate.sigmoid() * up, rtol=1e-4, atol=1e-4)
    for rows in (*range(1, 10), 12):
        np.testing.assert_array_equal(times(x[-rows:], linear)[0], together[-rows:])


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_stays_so(value):
    weight = usual(64).bfloat16()
    weight[9, 3] = value
    products, compact = times(torch.ones(1, INPUTS), Linear(weight))
    assert (compact, np.flatnonzero(~np.isfinite(products)).tolist()) == (True, [9])


def test_a_pruned_matrix_stays_as_it_is():
    weight = (usual(64) * (usual(64, seed=1) > 0)).bfloat16()
    unpacked, compact = times(torch.eye(INPUTS), Linear(weight))
    assert not compact
    np.testing.assert_array_equal(unpacked.T, weight.float())
