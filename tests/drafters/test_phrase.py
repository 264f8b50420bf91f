from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dssd.drafters.phrase import PhraseDrafter
from dssd.drafters.tree import Node
from dssd.pack.phrases import LONGEST, Phrases
from dssd.sampling import Sampler

GIVEN = [99] * LONGEST


def table(*texts):
    roles = ([0] * LONGEST + [2] * len(text) for text in texts)
    return Phrases.of(
        (np.array(GIVEN + t), np.array(r, np.uint8)) for t, r in zip(texts, roles, strict=True)
    )


def probabilities(phrases, text, drafted=()):
    drafter, node = PhraseDrafter(phrases), Node(text[-1])
    drafter.start(text, Sampler())
    for token in drafted:
        node = node.child(token)
    return {draft.token: draft.probability for draft in drafter.propose([node])[0]}


@given(st.lists(st.integers(0, 3), min_size=1, max_size=40), st.integers(0, 4))
def test_one_token_is_followed_as_often_as_a_plain_count_says(text, last):
    counts = Counter(b for a, b in pairwise(text) if a == last)
    found = probabilities(table(text), [50, last])
    assert set(found) == set(counts)
    assert sum(found.values()) < 1
    for token, count in counts.items():
        assert found[token] / sum(found.values()) == pytest.approx(count / counts.total())


def test_a_longer_match_through_drafted_tokens_beats_a_commoner_short_one():
    found = probabilities(
        table([1, 2, 3, 40], [7, 1, 2, 3, 40], [3, 50, 3, 50, 3, 50]), [1], [2, 3]
    )
    assert found[40] > found[50] > 0


def test_given_tokens_are_never_proposed_and_a_text_counts_once():
    phrases = table([1, 2], [1, 2], [70_000, 5])
    assert probabilities(phrases, [2]) == {}
    assert set(probabilities(phrases, [70_000])) == {5}
    assert [ids.tolist()[LONGEST:] for ids, _ in phrases.texts()] == [[1, 2], [70_000, 5]]
