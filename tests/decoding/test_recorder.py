import pytest
import torch

from dssd.model.runner import Runner
from tests.tiny import PROMPT, Scripted, in_transformers


def test_counts_are_those_worked_out_by_hand(engine, answer):
    run = engine.generate(PROMPT, max_new_tokens=11, drafters=[Scripted(answer, 3)], compare=True)
    assert [len(round_.ids) for round_ in run.rounds] == [1, 4, 4, 2]
    assert run.stats["tau"] == 10 / 3
    assert run.stats["by_source"] == {"model": 4, "draft": 7}
    assert (run.stats["passes"], run.ar.stats["passes"]) == (3, 10)
    assert run.decode_tokens_per_s == 10 / sum(round_.seconds for round_ in run.rounds[1:])
    assert run.timelines["dssd"][-1][0] == pytest.approx(run.stats["decode_seconds"])


def test_figures_that_do_not_apply_are_none(engine):
    run = engine.generate(PROMPT, max_new_tokens=4)
    assert run.ar is run.speedup is run.identical is None
    assert engine.generate(PROMPT, max_new_tokens=1, compare=True).speedup is None


def test_a_round_records_its_tree_its_path_and_what_was_rejected(engine, answer):
    drafter = Scripted([*answer[:3], 7, 8, 9], reach=4)
    round_ = engine.generate(PROMPT, max_new_tokens=8, drafters=[drafter]).rounds[1]
    assert [(g.id, g.parent) for g in round_.tree] == [
        (answer[1], 0),
        (answer[2], 1),
        (7, 2),
        (8, 3),
    ]
    assert (round_.path, [node.id for node in round_.rejected]) == ([0, 1, 2], [7, 8])
    assert round_.ids == tuple(answer[1:4])
    assert 0 < dict(round_.drafter_seconds)["draft"] < round_.draft_seconds < round_.seconds


def test_the_heads_four_candidates_are_recorded(engine):
    run = engine.generate(PROMPT, max_new_tokens=30, drafters=["head"])
    for round_ in run.rounds[1:-1]:
        said = round_.candidates[0]
        assert len(said) == 4
        assert (round_.sources[0] == "head") == (
            said[0].id == round_.ids[0] and len(round_.ids) > 1
        )


def test_a_piece_that_was_held_back_knows_its_token(engine):
    text = engine.generate(PROMPT, max_new_tokens=40).text
    run = engine.generate(PROMPT, max_new_tokens=40, stop=text[:9] + "\0\0", drafters=())
    places = [place for round_ in run.rounds for place in round_.places]
    assert (run.text, run.rounds[0].pieces, places[0]) == (text, (), 0)
    assert places == sorted(places)


def test_a_difference_is_recorded_with_its_place_and_logit_gap(load, folder, answer, monkeypatch):
    engine, pick = load(folder), Runner.pick_after
    firsts = iter([lambda *given: 5, pick])
    monkeypatch.setattr(Runner, "pick_after", lambda *given: next(firsts)(*given))
    run = engine.generate(PROMPT, max_new_tokens=3, compare=True)
    logits = in_transformers(folder)(torch.tensor([run.prompt_ids])).logits[0, -1]
    assert (run.identical, run.first_difference) == (False, 0)
    assert run.logit_gap == pytest.approx(float(logits[answer[0]] - logits[5]), abs=1e-3)
