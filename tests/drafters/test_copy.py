from dssd.drafters.copy import CopyDrafter
from dssd.sampling import Sampler
from dssd.tree import Node


def chances(text, drafted=()):
    drafter, node = CopyDrafter(), Node(text[-1])
    drafter.start(text[:-1], Sampler())
    drafter.commit(text[-1:])
    for token in drafted:
        node = node.child(token)
    return {draft.token: draft.probability for draft in drafter.propose([node])[0]}


def test_the_longest_match_beats_a_commoner_short_one():
    found = chances([1, 2, 3, 40, 3, 50, 3, 50, 1, 2, 3])
    assert found[40] > found[50] > 0
    assert sum(found.values()) < 1


def test_equal_matches_are_weighed_by_count():
    found = chances([1, 7, 10, 1, 8, 11, 1, 8, 12, 1])
    assert found[8] == 2 * found[7]


def test_a_match_goes_on_through_drafted_tokens():
    assert set(chances([1, 2, 3, 4, 9, 1], drafted=[2, 3])) == {4}


def test_an_unseen_ending_proposes_nothing():
    assert chances([1, 2, 3]) == {}


def test_a_common_token_has_a_bounded_number_of_followers():
    assert len(chances([t for other in range(1, 500) for t in (0, other)] + [0])) == 4
