from dataclasses import replace

import numpy as np
import pytest
import torch

from dssd import InputError
from dssd.kernels import choose_kernels
from dssd.kernels.layout import branches, chain, in_place
from dssd.kernels.protocol import Attention, Linear, Norm, Rope
from dssd.sampling import Sampler

REFERENCE = choose_kernels("cpu", "reference")


def table_of(kernels, x):
    table = kernels.table(*x.shape)
    kernels.fill(table, x.numpy())
    return table


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.int8])
@pytest.mark.parametrize(
    ("inputs", "outputs", "fused"), [(70, 130, False), (1000, 77, True), (2048, 5, False)]
)
def test_linear_has_float32_quality_and_the_same_bits_for_any_rows(
    kernels, dtype, inputs, outputs, fused
):
    torch.manual_seed(0)
    rows, linear = 35, Linear(torch.randn(outputs * (1 + fused), inputs) / inputs**0.5)
    if fused:
        linear = replace(
            linear,
            bias=torch.randn(2 * outputs),
            norm=Norm(torch.randn(inputs)),
            activation="silu",
            gated=True,
        )
    elif inputs == 70:
        norm, after = (
            Norm(torch.randn(70), bias=torch.randn(70), centred=True),
            Norm(torch.randn(130)),
        )
        linear = replace(linear, norm=norm, activation="gelu_tanh", result_norm=after)
    if dtype == torch.int8:
        linear = linear.quantized()
    linear = replace(linear, weight=linear.weight.to(dtype))
    x, residual = torch.randn(rows, inputs), torch.randn(rows, outputs)

    def program(kernels):
        matrix, xs, more = kernels.matrix(linear), table_of(kernels, x), table_of(kernels, residual)
        return kernels.compile(
            lambda ops: [ops.linear(ops.load(xs), matrix, ops.load(more) if fused else None)], rows
        )

    tuned, layout = program(kernels), chain([0] * rows, 0)
    together, expected = tuned(layout)[0].copy(), program(REFERENCE)(layout)[0]
    assert np.linalg.norm(together - expected) < 3e-6 * np.linalg.norm(expected)
    for start, count in ((34, 1), (3, 5)):
        part = tuned(chain([0] * count, start))[0]
        np.testing.assert_array_equal(part, together[start : start + count])


def attention_program(kernels, heads, kv_heads, dim, slots, sequences=1, window=None, normed=False):
    """Over a cache that is full of random keys and values."""
    torch.manual_seed(0)
    shape = Attention(heads, kv_heads, dim, Rope.usual(dim, 1e4))
    norms = torch.randn(2, 2, dim) if normed else None
    shape = replace(shape, windows={1: window} if window else {}, norms=norms)
    matrix = kernels.matrix(Linear(2 * torch.randn(200, (heads + 2 * kv_heads) * dim)))
    cache = kernels.cache(shape, 2, slots, sequences)
    for each in (cache.keys, cache.values):
        each.copy_(torch.randn(each.shape))
    program = kernels.compile(lambda ops: [ops.attend(ops.embed(matrix), cache, 1)], 40)
    return lambda layout: program(layout)[0].copy(), kernels.mover(cache, [])


@pytest.mark.parametrize(
    ("shape", "prefix", "more"),
    [
        ((6, 2, 10), 0, {"normed": True}),
        ((3, 1, 64), 61, {}),
        ((1, 1, 128), 542, {}),
        ((1, 1, 8), 1100, {}),
        ((2, 1, 16), 50, {"window": 2}),
        ((1, 1, 16), 1100, {"window": 78}),
    ],
)
@pytest.mark.slow
def test_attention_matches_the_reference_and_is_the_same_bits_in_any_tree(
    kernels, shape, prefix, more
):
    paths = [[prefix + step for step in path] for path in ([0], [0, 1], [0, 2], [0, 2, 3])]
    tree, (run, move) = (
        branches([1, 2, 3, 4], paths, prefix),
        attention_program(kernels, *shape, 1200, **more),
    )
    in_tree = run(tree)
    np.testing.assert_allclose(
        in_tree, attention_program(REFERENCE, *shape, 1200, **more)[0](tree), atol=1e-4
    )
    move(paths[-1], prefix)
    found = [*in_tree[[0, 2, 3]], *run(chain([5], prefix + 3))]
    alone = [run(chain([token], at))[0] for at, token in enumerate([1, 3, 4, 5], prefix)]
    np.testing.assert_array_equal(found, alone)
    np.testing.assert_array_equal(found, run(chain([1, 3, 4, 5, *range(8)], prefix))[:4])


def test_a_prefill_is_the_same_bits_as_its_rows_alone(kernels):
    run, _ = attention_program(kernels, 2, 1, 16, 64)
    whole = run(chain(range(40), 0))
    for at in (31, 32, 39):
        np.testing.assert_array_equal(run(chain([at], at))[0], whole[at])


def test_attention_keeps_the_texts_of_a_batch_apart(kernels):
    layout = in_place([5, 6, 7, 8], [126, 40, 41, 0], [0, 1, 1, 2])
    found, expected = (
        attention_program(k, 4, 2, 16, 131, 3)[0](layout) for k in (kernels, REFERENCE)
    )
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_copied_rows_embed_as_their_originals(kernels):
    weights = torch.randn(300, 1100).bfloat16()
    source, target = kernels.matrix(Linear(weights)), kernels.matrix(Linear(0 * weights))
    kernels.copy_rows(target, [200, 3], source, [7, 299])
    (found,) = kernels.compile(lambda ops: [ops.embed(target)], 4)(chain([3, 200, 4], 0))
    np.testing.assert_array_equal(
        found, weights[[299, 7, 0]].float() * torch.tensor([[1], [1], [0]])
    )


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"repetition_penalty": 9.0},
        {"temperature": 1e-300},
        {"temperature": 3.0},
        {"temperature": 3.0, "top_k": 5},
        {"temperature": 0.8, "top_p": 0.3},
        {"temperature": 2.0, "min_p": 0.2},
        {"temperature": 2.0, "top_k": 10**12, "top_p": 0.0},
        {"temperature": 2.0, "top_k": 40, "top_p": 0.6, "repetition_penalty": 1.5},
    ],
    ids=str,
)
def test_the_device_picks_what_the_sampler_picks(kernels, settings):
    torch.manual_seed(0)
    logits, sampler = torch.randn(16, 9000), Sampler(seed=5, **settings)
    logits[:, [8999, 20, 21, 22]] = torch.tensor([7.0, 6.0, 5.0, 5.0])
    text, paths = [3, 8999, 4], [[2], [2, 3], [2, 4], [2, 4, 5], [2, 4, 5, 6]]
    tree = branches([4, 21, 20, 20, 8999], paths, 2)

    def picks(kernels):
        table = table_of(kernels, logits)
        picker = kernels.picker(kernels.compile(lambda ops: [ops.load(table)], 8), 9000)
        return list(map(picker(tree, sampler, text), range(5)))

    assert picks(kernels) == picks(REFERENCE)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("sampler", [Sampler(), Sampler(1.0, top_p=0.5)], ids=["greedy", "sampled"])
def test_logits_that_are_not_finite_give_no_pick(kernels, sampler, value):
    logits = torch.zeros(2, 90)
    logits[1, 50] = value
    table = table_of(kernels, logits)
    picker = kernels.picker(kernels.compile(lambda ops: [ops.load(table)], 2), 90)
    with np.errstate(all="ignore"):
        picks = picker(chain([0, 0], 0), sampler, [0])
    assert 0 <= picks(0) < 90
    with pytest.raises(InputError, match="not finite"):
        picks(1)


@pytest.mark.parametrize(
    "layout", [chain([9], 0), chain([-1], 0), chain([0], 4), chain([0] * 3, 0)]
)
def test_a_layout_outside_the_buffers_is_refused(kernels, layout):
    matrix, table = kernels.matrix(Linear(torch.ones(9, 3))), kernels.table(4, 3)
    program = kernels.compile(lambda ops: ops.store(table, ops.embed(matrix)) or [], 2)
    with pytest.raises(IndexError):
        program(layout)
