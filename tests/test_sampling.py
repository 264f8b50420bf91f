from collections import Counter
from itertools import product

import numpy as np
import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from dssd.sampling import Sampler

LOGITS = np.random.default_rng(0).normal(size=(9, 8)).astype(np.float32)


def exact(logits, top_k, top_p):
    scores = torch.tensor(logits)[None]
    for warper in TemperatureLogitsWarper(0.7), TopKLogitsWarper(top_k), TopPLogitsWarper(top_p):
        scores = warper(None, scores)
    return scores.softmax(-1)[0].numpy()


@pytest.mark.parametrize(("top_k", "top_p"), [(8, 1.0), (3, 1.0), (6, 0.7)])
def test_two_token_frequencies_pass_a_chi_square_test(top_k, top_p):
    draws, seen = 6000, Counter()
    for seed in range(draws):
        sampler = Sampler(0.7, top_k, top_p, seed=seed)
        first = sampler.pick(LOGITS[8], [0])
        seen[first, sampler.pick(LOGITS[first], [0, first])] += 1
    expected = {
        (a, b): draws * exact(LOGITS[8], top_k, top_p)[a] * exact(LOGITS[a], top_k, top_p)[b]
        for a, b in product(range(8), repeat=2)
    }
    possible = {pair: count for pair, count in expected.items() if count}
    assert set(seen) <= set(possible)
    chi_square = sum((seen[pair] - count) ** 2 / count for pair, count in possible.items())
    assert chi_square < len(possible) + 4 * (2 * len(possible)) ** 0.5


@pytest.mark.parametrize("sampler", [Sampler(1e-300), Sampler(5, top_k=1), Sampler(5, top_p=0)])
def test_the_narrowest_settings_are_greedy(sampler):
    assert sampler.pick(LOGITS[0], [0]) == LOGITS[0].argmax()


def test_a_seed_keeps_its_tokens_from_release_to_release():
    logits = np.random.default_rng(0).normal(size=5000).astype(np.float32)
    picks = [Sampler(1.0, seed=7).pick(logits, [0] * length) for length in range(1, 7)]
    assert picks == [3375, 2259, 4604, 211, 2571, 4735]


@pytest.mark.parametrize("top_p", [0, 0.3, 0.9, 0.999])
def test_top_p_keeps_what_a_full_sort_keeps(top_p):
    for seed, spread in enumerate((0.01, 1, 4, 30)):
        logits = np.random.default_rng(seed).normal(0, spread, 5000).astype(np.float32)
        ranked = np.sort(logits)[::-1].astype(np.float64)
        mass = np.exp((ranked - ranked[0]) / 0.7).cumsum()
        assert (
            Sampler(0.7, top_p=top_p)._floor(logits) == ranked[(mass >= top_p * mass[-1]).argmax()]
        )


@pytest.mark.parametrize("min_p", [0.01, 0.3, 1.0])
def test_min_p_keeps_what_transformers_keeps(min_p):
    for logits in LOGITS:
        kept = MinPLogitsWarper(min_p)(None, torch.tensor(logits)[None] / 0.7)[0].isfinite()
        assert (logits >= Sampler(0.7, min_p=min_p)._floor(logits)).tolist() == kept.tolist()
