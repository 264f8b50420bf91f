from dataclasses import replace

from dssd import Generation, Round
from dssd.records.parts import DraftNode, Setup
from render.figures import acceptance_by_depth, tokens_per_round
from render.findings import findings


def round_(kept, verify, tree=(), spent=()):
    ids, drafting = (1,) * (kept + 1), sum(seconds for _, seconds in spent)
    sources = (*(node.source for node in tree[:kept]), "model")
    times = {"draft_seconds": drafting, "verify_seconds": verify, "drafter_seconds": spent}
    return Round(ids, sources, (), verify + drafting, tree=tree, texts=("a",) * len(ids), **times)


def compared(*rounds):
    first, tokens = round_(0, 0.5), sum(len(each.ids) for each in rounds)
    plain = Generation([0], (first, *[round_(0, 0.1)] * tokens), "length")
    setup = Setup("m", drafters=("copy", "head", "phrase"))
    return Generation(
        [0], (first, *rounds), "length", ("copy", "phrase", "model"), ar=plain, setup=setup
    )


TREE = DraftNode(1, "a", "copy", 0.9, 0), DraftNode(2, "b", "phrase", 0.1, 1)
SPENT = ("copy", 0.01), ("phrase", 0.03)


def test_each_drafters_gain_and_cost_are_those_worked_out_by_hand():
    run = compared(*[round_(1, 0.12, TREE, SPENT)] * 10)
    found = findings(run)
    assert found["Where the time went"][0].startswith(
        "Decoding took 1.60 s: 75% verifying, 25% drafting"
    )
    assert "2.00 tokens and cost 1.60 plain passes" in found["Where the time went"][1]
    copy, phrase, _ = found["Which drafters paid"]
    assert copy.startswith("Copy from context paid: 10 of 10 drafts kept, which saved 1.00 s.")
    assert copy.endswith("cost 200 ms.")
    assert phrase.startswith("Common phrases did not pay: 0 of 10")
    assert found["What limits the speedup"][0].startswith("The cost of drafting is the limit")
    assert found["What to try"][:2] == [
        "Turn off Common phrases. It cost 400 ms more than it saved.",
        "Turn on what this run left out: Exit head.",
    ]


def test_a_slowdown_is_explained():
    (said, *_) = findings(compared(*[round_(0, 0.12, TREE[1:2], SPENT)] * 10))[
        "What limits the speedup"
    ]
    assert said.startswith(
        "This run was 38% slower than plain decoding. It saved 0 passes and spent 600 ms"
    )


def test_a_difference_is_shown_with_its_gap():
    run = compared(round_(0, 0.1), replace(round_(0, 0.1), ids=(7,), texts=("z",)))
    assert findings(replace(run, logit_gap=2e-5))["The outputs differ"] == [
        "At token 3, DSSD wrote “z” and plain decoding wrote “a”.",
        "Their logits are 2e-05 apart. That is a near tie, which rounding can tip.",
    ]


def test_depths_and_sizes_are_those_worked_out_by_hand():
    deep = TREE[0], TREE[0]._replace(parent=1)
    run = compared(round_(2, 0.1, deep), round_(1, 0.1, TREE), round_(0, 0.1), round_(0, 0.1))
    assert (acceptance_by_depth(run), tokens_per_round(run)) == ([0.5, 0.25], [2, 1, 1])
