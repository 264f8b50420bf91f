import numpy as np
import pytest

from dssd.drafters.judge import Evidence
from dssd.training.rehearse import Case, fit_judge


def evidence(copy, head):
    chances = np.array([[copy[0], 0, head[0], 0], [copy[1], 0, head[1], 0]], float)
    return Evidence(chances, np.array([1.0, 0, 1, 0]), np.ones(2), np.zeros(2), 0.0, 0)


def test_the_judge_learns_how_often_agreement_and_dissent_are_right():
    agreed, split = evidence([0.5, 0], [0.5, 0.1]), evidence([0.5, 0], [0, 0.5])
    cases = [
        Case(said, said.chances > 0, np.arange(2) == right)
        for said, counts in ((agreed, (900, 20, 80)), (split, (100, 400, 500)))
        for right, count in enumerate(counts)
        for _ in range(count)
    ]
    judge = fit_judge(cases, ["copy", "head"])
    assert judge.chances(agreed) == pytest.approx([0.9, 0.02], abs=0.04)
    assert judge.chances(split) == pytest.approx([0.1, 0.4], abs=0.04)
