from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dssd import InputError
from dssd.kernels import cpu
from dssd.kernels.cpu import screening
from dssd.kernels.layout import chain
from dssd.kernels.protocol import Linear, Norm
from dssd.sampling import Sampler

VOCABULARY, HIDDEN, ROWS = 5000, 64, 4
SAMPLERS = st.builds(
    Sampler,
    temperature=st.sampled_from([0.0, 1e-6, 0.05, 0.8, 5.0]),
    top_k=st.sampled_from([0, 0, 1, 3, 50, 10**6]),
    top_p=st.sampled_from([1.0, 1.0, 0.6]),
    repetition_penalty=st.sampled_from([1.0, 0.7, 1.01, 1.5]),
    seed=st.integers(0, 99),
    min_p=st.sampled_from([0.0, 0.0, 0.3, 1.0]),
    frequency_penalty=st.sampled_from([0.0, 0.0, 0.75, -0.5]),
)


@pytest.fixture(scope="module", autouse=True)
def never_resting():
    with patch.object(screening, "USELESS", 1):
        yield


@cache
def output(dtype):
    """Its rows come in tens: some equal, and the others closer than 8 bits can tell apart."""
    torch.manual_seed(0)
    weight = torch.randn(VOCABULARY // 10, HIDDEN).repeat(10, 1) / 4
    weight[VOCABULARY // 3 :] *= 1 + torch.randn(VOCABULARY - VOCABULARY // 3, HIDDEN) / 300
    kernels = cpu.CpuKernels()
    matrix = kernels.matrix(
        Linear(weight.to(dtype), norm=Norm(torch.rand(HIDDEN) + 1), looked_up=True)
    )
    states = kernels.table(64, HIDDEN)
    program = kernels.compile(lambda ops: [ops.linear(ops.load(states), matrix)], ROWS)
    with patch.object(screening, "FEWEST_WEIGHTS", 0):
        return states, program, kernels.picker(program, VOCABULARY)


@settings(max_examples=150)
@given(SAMPLERS, st.sampled_from([torch.bfloat16, torch.float32]), st.integers(0, 999))
def test_the_pick_is_that_of_the_whole_matrix(sampler, dtype, seed):
    (states, program, picker), rng = output(dtype), np.random.default_rng(seed)
    states[:] = rng.standard_t(2, states.shape)
    logits = program(chain([0] * ROWS, 8))[0].copy()
    best = np.argsort(-logits, axis=1)[:, :12]
    text = rng.permutation(best.ravel())[: 8 + ROWS].tolist()  # so that the penalty matters
    pick = picker(chain(text[8:], 8), sampler, text)
    for row in range(ROWS):
        assert pick(row) == sampler.pick(logits[row], text[: 9 + row])


@given(SAMPLERS.filter(lambda each: not each.needs_every_logit), st.integers(0, 999))
def test_a_sampler_needs_only_its_contenders_wherever_the_logits_lie_in_their_bounds(sampler, seed):
    rng, history = np.random.default_rng(seed), list(range(20))
    logits = (rng.integers(-9, 9, 60) / 4).astype(np.float32)
    allowed = rng.random(60) < 0.3
    if seed % 2 and allowed.any():
        sampler = replace(sampler, constraint=SimpleNamespace(allowed=lambda answer: allowed))
    below, above = rng.choice(np.float32([0, 0.25, 1]), (2, 60))
    needed, few = sampler.contenders(logits - below, logits + above, history), logits - np.inf
    few[needed] = logits[needed]
    assert sampler.pick(few, history) == sampler.pick(logits, history)


@pytest.mark.parametrize("sampler", [Sampler(), Sampler(temperature=0.8)])
def test_few_logits_are_computed_in_full(sampler):
    states, _, picker = output(torch.bfloat16)
    states[:] = np.random.default_rng(0).normal(size=states.shape)
    with patch.object(Sampler, "pick", lambda _, logits, history: np.isfinite(logits).sum()):
        assert picker(chain([0], 0), sampler, [0])(0) < VOCABULARY / 2


@pytest.mark.parametrize("choices", [[0], [4321], [17, 4321]])
def test_a_schemas_only_choice_is_picked_without_screening(choices):
    states, program, picker = output(torch.bfloat16)
    states[:] = np.random.default_rng(0).normal(size=states.shape)
    allowed = np.isin(np.arange(VOCABULARY), choices)
    sampler = Sampler(temperature=0.8, constraint=SimpleNamespace(allowed=lambda answer: allowed))
    expected = sampler.pick(program(chain([0], 0))[0][0], [0])
    with patch.object(screening, "_bounds", wraps=screening._bounds) as bounds:
        assert picker(chain([0], 0), sampler, [0])(0) == expected
    assert bounds.called == (len(choices) > 1)


def test_screening_rests_where_it_rules_out_nothing(monkeypatch):
    states, _, picker = output.__wrapped__(torch.float32)
    states[:], screened = 1, []
    monkeypatch.setattr(screening, "USELESS", 0.3)
    monkeypatch.setattr(
        Sampler, "contenders", lambda _, low, *rest: screened.append(1) or np.arange(len(low))
    )
    picks = {picker(chain([0], 0), Sampler(), [0])(0) for _ in range(30)}
    assert (len(picks), len(screened)) == (1, 3)


def test_a_state_that_is_not_finite_is_an_error():
    states, _, picker = output(torch.bfloat16)
    states[:] = np.nan
    with pytest.raises(InputError, match="not finite"):
        picker(chain([0], 0), Sampler(), [0])(0)
