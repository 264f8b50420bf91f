from dataclasses import replace
from itertools import product
from math import prod

import pytest

from dssd import InputError
from dssd.records.estimate import Estimate, pass_costs, tree_yields
from dssd.records.parts import Setup
from dssd.records.saved import from_json, to_json
from tests.tiny import PROMPT

FREE, DEAR = (1.0,) * 128, tuple(map(float, range(1, 129)))


@pytest.mark.parametrize("acceptance", [0.1, 0.45, 0.7])
def test_a_tree_has_the_likeliest_of_all_paths(acceptance):
    choices = [acceptance, *(acceptance * (1 - acceptance) / 2**rank for rank in range(1, 5))]
    paths = sorted(prod(path) for depth in range(7) for path in product(choices, repeat=depth))
    for rows, found in enumerate(tree_yields(acceptance, 7), 1):
        assert found.tokens == pytest.approx(sum(paths[-rows:]))


def test_a_chain_gives_the_speedup_of_leviathans_formula():
    expected = (1 - 0.9**6) / (1 - 0.9) / (5 * 0.1 + 1)
    assert Estimate(0.9, 0.1, FREE).speedups()[5] == pytest.approx(expected)


def test_the_fitted_curve_goes_through_the_run():
    estimate = Estimate.fitted(rows=4, tau=2.176, drafting=0.3, costs=(1.0, 1.0, 1.2, 1.5))
    assert (estimate.acceptance, estimate.drafter_cost) == (0.6, pytest.approx(0.1))
    assert estimate.speedups()[3] == pytest.approx(2.176 / 1.8)


def test_the_gain_ends_where_the_requests_fill_the_free_rows():
    eight_free = tuple(max(1, rows / 8) for rows in range(1, 129))
    ends = [Estimate(0.6, 0.0, costs).gain_ends_at for costs in (DEAR, eight_free, FREE)]
    assert ends == [1, 7, None]  # six requests cost 1.5 passes for 1.6 tokens


def test_batches_extend_the_costs_of_trees():
    setup = Setup(pass_seconds=(2, 3), batch_seconds=((1, 1), (2, 1), (4, 3)))
    assert pass_costs(setup) == (1, 1.5, 2, 3)


def test_a_run_keeps_the_batches_that_its_engine_timed(load, folder):
    engine = load(folder)
    engine.measure_batches()
    run = from_json(to_json(engine.generate(PROMPT, max_new_tokens=40)).encode())
    assert len(Estimate.of_run(run).speedups(requests=8)) == 16
    assert Estimate.of_run(engine.generate(PROMPT, max_new_tokens=9, drafters=())) is None
    for batches in (((1, 1.0), (10**9, 1.0)), ((2, 1.0), (1, 1.0)), ((1, 0.0),)):
        damaged = replace(run, setup=replace(run.setup, batch_seconds=batches))
        with pytest.raises(InputError, match="damaged"):
            from_json(to_json(damaged).encode())
