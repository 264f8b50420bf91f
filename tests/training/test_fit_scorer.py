import numpy as np
import pytest

from dssd.training.fit_scorer import Case, fit_scorer


def evidence(copy, head):
    return np.array([[*copy, 1], [0, 0, 0], [*head, 1], [0, 0, 0], [1, 1, 0], [0, 0, 0]], float)


def test_the_scorer_learns_how_often_agreement_and_dissent_are_right():
    agreed, split = evidence([0.5, 0], [0.5, 0.1]), evidence([0.5, 0], [0, 0.5])
    cases = [
        Case(said, said[:4, :-1].T > 0, np.arange(2) == right)
        for said, counts in ((agreed, (900, 20, 80)), (split, (100, 400, 500)))
        for right, count in enumerate(counts)
        for _ in range(count)
    ]
    scorer = fit_scorer(cases, ["copy", "head"])
    assert scorer.probabilities(agreed) == pytest.approx([0.9, 0.02], abs=0.04)
    assert scorer.probabilities(split) == pytest.approx([0.1, 0.4], abs=0.04)
