import math

import pytest

from dssd.planning.costs import LIFETIME, CostTracker, PassCosts, RunningCosts

TRUE = PassCosts({1: 22.0, 2: 22.0, 4: 22.5, 8: 23.0, 16: 39.0}, 3e-4)


def run(tracker, sizes, context=100, slowness=1.0):
    tracker.note_prefill(96, 0, 96 * 39 / 16)
    for size in sizes:
        tracker.note(size, context, slowness * TRUE.seconds(size, context))


@pytest.mark.parametrize("busy", [(8,), (8, 16), (1, 2, 4, 8, 16)])
def test_real_passes_correct_a_busy_moment_at_loading(busy):
    empty = {size: seconds * (3 if size in busy else 1) for size, seconds in TRUE.empty.items()}
    row = min(seconds / size for size, seconds in empty.items())
    tracker = CostTracker(PassCosts(empty, TRUE.attention * row / (39 / 16)))
    run(tracker, [1])
    assert tracker.at(100).empty[8] < 1.25 * TRUE.empty[8]  # so it gets tried
    run(tracker, [*TRUE.empty] * 3)
    assert tracker.by_rows(100) == pytest.approx(TRUE.by_rows(100), rel=0.02)


def test_a_long_context_has_costs_of_its_own():
    tracker = CostTracker(TRUE)
    run(tracker, [*TRUE.empty] * 3)
    run(tracker, [*TRUE.empty] * 3, context=4000, slowness=1.5)
    assert tracker.at(4000).seconds(8, 4000) == pytest.approx(1.5 * TRUE.seconds(8, 4000))
    assert tracker.at(100).seconds(8, 100) == pytest.approx(TRUE.seconds(8, 100))


def test_a_size_that_looked_dear_is_tried_again_later():
    tracker = CostTracker(TRUE)
    run(tracker, [16] * 3, slowness=3)
    assert tracker.at(100).empty[16] > 100
    run(tracker, [4] * LIFETIME)
    assert tracker.at(100).empty[16] <= 39


def test_slow_arithmetic_raises_the_cost_of_rows_and_not_of_a_plain_pass():
    usual = {rows: math.hypot(4, rows - 1) for rows in range(1, 9)}
    costs = RunningCosts(CostTracker(PassCosts(usual, 0)))
    for slowness in (1,) * 3 + (1.5,) * 7:
        costs.note(8, 0, math.hypot(4, 7 * slowness))
    found = costs.by_rows(0)
    assert (found[0], found[7]) == pytest.approx((4, math.hypot(4, 10.5)), rel=0.02)
