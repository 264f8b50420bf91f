import numpy as np
import pytest

from dssd.training.rehearse import Case, fit_judge


def evidence(copy, head):
    return np.array([[*copy, 1], [0, 0, 0], [*head, 1], [0, 0, 0], [1, 1, 0], [0, 0, 0]], float)


def test_the_judge_learns_how_often_agreement_and_dissent_are_right():
    agreed, split = evidence([0.5, 0], [0.5, 0.1]), evidence([0.5, 0], [0, 0.5])
    cases = [
        Case(said, said[:4, :-1].T > 0, np.arange(2) == right)
        for said, counts in ((agreed, (900, 20, 80)), (split, (100, 400, 500)))
        for right, count in enumerate(counts)
        for _ in range(count)
    ]
    judge = fit_judge(cases, ["copy", "head"])
    assert judge.chances(agreed) == pytest.approx([0.9, 0.02], abs=0.04)
    assert judge.chances(split) == pytest.approx([0.1, 0.4], abs=0.04)
