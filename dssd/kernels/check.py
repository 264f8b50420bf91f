"""Holds tuned kernels to the reference on a small case, before a model is trusted to them."""

from dataclasses import replace

import numpy as np
import torch

from dssd.kernels.layout import POSITION, branches, chain
from dssd.kernels.protocol import Activations, Attention, Floats, Kernels, Linear, Norm, Ops, Rope
from dssd.kernels.reference import ReferenceKernels, pick_on_host
from dssd.sampling import Sampler

PREFIX, VOCABULARY, HIDDEN = 34, 96, 512  # enough for far keys, and for split sums
TOLERANCE = 3e-5  # of the largest logit. TF32 would be off by ten times as much.
TEXT, DRAFTS = list(range(PREFIX + 1)), [40, 41]
TREE = branches([PREFIX, *DRAFTS], [[PREFIX], [PREFIX, PREFIX + 1], [PREFIX, PREFIX + 2]], PREFIX)
SAMPLER = Sampler(temperature=1.5, top_k=30, top_p=0.9, repetition_penalty=1.2, seed=1)


def _run(kernels: Kernels) -> tuple[Floats, list[int], Floats, Floats]:
    """A tree's logits and picks, a next token's logits after it, and those without any tree."""
    generator = torch.Generator().manual_seed(0)
    shape = Attention(4, 2, 16, Rope.usual(16, 1e4))

    def linear(outputs: int, inputs: int) -> Linear:
        weight = torch.randn(outputs, inputs, generator=generator) / inputs**0.5
        return Linear(weight, norm=Norm(1 + torch.rand(inputs, generator=generator)))

    words, mix, square = linear(VOCABULARY, HIDDEN), linear(2 * HIDDEN, 64), linear(HIDDEN, HIDDEN)
    layer_norm = Norm(torch.ones(HIDDEN), bias=square.weight[0], centred=True)
    parts = (
        replace(words, weight=words.weight.bfloat16(), looked_up=True),
        linear(128, HIDDEN),
        replace(mix.quantized(), activation="silu", gated=True),
        replace(square, norm=layer_norm, activation="gelu", result_norm=square.norm),
    )
    table, qkv, gated, normed = map(kernels.matrix, parts)
    cache, states = kernels.cache(shape, 1, PREFIX + 4), kernels.table(PREFIX + 4, HIDDEN)

    def compute(ops: Ops) -> list[Activations]:
        x = ops.embed(table)
        x = ops.linear(ops.attend(ops.linear(x, qkv), cache, 0), gated, residual=x)
        ops.store(states, ops.linear(x, normed, residual=x))
        return [ops.linear(ops.load(states), table)]

    program = kernels.compile(compute, PREFIX)
    program(chain(TEXT[:-1], 0))
    logits = program(TREE)[0].copy()
    picks = list(map(kernels.picker(program, VOCABULARY)(TREE, SAMPLER, TEXT), range(len(TREE))))
    kernels.mover(cache, [states])([PREFIX, PREFIX + 2], PREFIX)
    after = program(chain([7], int(TREE[-1, POSITION]) + 1))[0].copy()
    plain = program(chain([PREFIX, DRAFTS[1], 7], PREFIX))[0].copy()
    return logits, picks, after, plain


def check_kernels(kernels: Kernels) -> None:
    """Raises an ArithmeticError that says what is wrong."""
    logits, picks, after, plain = _run(kernels)
    expected = _run(ReferenceKernels(torch.device("cpu")))[0]
    error = np.abs(logits - expected).max() / np.abs(expected).max()
    if not error < TOLERANCE:
        raise ArithmeticError(f"their logits are off by {error:.1e} of the largest")
    if not np.array_equal(np.concatenate([logits[::2], after]), plain):
        raise ArithmeticError("their logits depend on the shape of the pass")
    on_host = pick_on_host(lambda _: [logits], VOCABULARY)(TREE, SAMPLER, TEXT)
    if picks != list(map(on_host, range(len(TREE)))):
        raise ArithmeticError("they pick other tokens than the sampler")
