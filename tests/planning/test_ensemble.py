"""Drafters beside the shipped 135M pack's scorer, with rows that cost what they do on a CPU."""

import pytest

from dssd.bench.own import WrongDrafter
from dssd.drafters.copy import CopyDrafter
from dssd.drafters.tree import Node
from dssd.planning.ensemble import Ensemble
from dssd.planning.planner import Planner
from dssd.sampling import Sampler
from tests.tiny import REAL_MODEL, FixedCosts, Scripted

PROMPTS = (
    "How does a bicycle pump work?",
    "List five tips for a job interview.",
    "Why do leaves change colour?",
    "Describe a busy railway station.",
    "What is compound interest?",
)


@pytest.fixture(scope="module")
def real(load):
    engine = load(REAL_MODEL)
    costs = {rows: max(1.0, rows / 8) + rows / 50 for rows in range(1, 17)}
    engine.costs, commit = FixedCosts(costs), Planner.commit
    with pytest.MonkeyPatch.context() as patch:  # so that no clock decides anything
        patch.setattr(
            Planner, "commit", lambda planner, path, ids, _: commit(planner, path, ids, 1.2)
        )
        yield engine


def tau(engine, prompts, *more):
    runs = [
        engine.generate(p, max_new_tokens=96, drafters=[*engine.drafters, *more]) for p in prompts
    ]
    return sum(len(run.ids) - 1 for run in runs) / sum(run.stats["passes"] for run in runs)


@pytest.mark.slow
def test_a_sure_and_wrong_drafter_costs_under_three_percent_of_tau(real):
    assert tau(real, PROMPTS, WrongDrafter()) > 0.97 * tau(real, PROMPTS)


def test_a_good_drafter_soon_prevails_beside_the_scorer(real):
    answer = real.generate(PROMPTS[0], max_new_tokens=96).ids
    assert tau(real, PROMPTS[:1], Scripted(answer, reach=15)) > 2 * tau(real, PROMPTS[:1])


def test_the_scorer_stays_on_beside_a_drafter_that_it_does_not_know(real):
    def first_tree(*more):
        run = real.generate(PROMPTS[0], max_new_tokens=9, drafters=[*real.drafters, *more])
        return run.rounds[1].tree

    assert first_tree(Scripted([])) == first_tree() != ()


def test_a_drafter_that_does_better_than_it_promised_does_not_become_certain():
    ensemble = Ensemble([CopyDrafter()])
    ensemble.start([1, 2, 3, 9, 1, 2, 3], Sampler())
    (claimed,) = ensemble.drafts(Node(3))
    ensemble.members[0].trust.add(kept=4, promised=1)  # which makes it 2
    (trusted,) = ensemble.drafts(Node(3))
    odds = [each.probability / (1 - each.probability) for each in (claimed, trusted)]
    assert odds[1] == pytest.approx(2 * odds[0])
