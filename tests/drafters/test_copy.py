from dssd.drafters.copy import CopyDrafter
from dssd.drafters.tree import Node
from dssd.sampling import Sampler


def probabilities(text, drafted=()):
    drafter, node = CopyDrafter(), Node(text[-1])
    drafter.start(text[:-1], Sampler())
    drafter.commit(text[-1:])
    for token in drafted:
        node = node.child(token)
    return {draft.token: draft.probability for draft in drafter.propose([node])[0]}


def test_the_longest_match_beats_a_commoner_short_one():
    found = probabilities([1, 2, 3, 40, 3, 50, 3, 50, 1, 2, 3])
    assert found[40] > found[50] > 0
    assert sum(found.values()) < 1


def test_equal_matches_are_weighed_by_count():
    found = probabilities([1, 7, 10, 1, 8, 11, 1, 8, 12, 1])
    assert found[8] == 2 * found[7]


def test_a_match_goes_on_through_drafted_tokens():
    assert set(probabilities([1, 2, 3, 4, 9, 1], drafted=[2, 3])) == {4}


def test_an_unseen_ending_proposes_nothing():
    assert probabilities([1, 2, 3]) == {}


def test_a_common_token_has_a_bounded_number_of_followers():
    few, many = ([t for other in range(1, end) for t in (0, other)] + [0] for end in (20, 500))
    assert len(probabilities(few)) == len(probabilities(many)) < 19


def test_it_knows_where_it_found_each_draft():
    drafter, root = CopyDrafter(prediction=[7, 8, 9]), Node(7)
    drafter.start([1, 2, 3, 4, 5, 6], Sampler())
    drafter.commit([7])
    assert drafter.origin(root.child(8)) == ("prediction", 1, 7)
    drafter.commit([20, 21, 1, 2, 3, 4])
    assert drafter.origin(root.child(5)) == ("prompt", 4, 4)
    assert drafter.origin(root.child(20).child(21)) == ("answer", 2, 1)
    assert drafter.origin(root.child(99)) is None
