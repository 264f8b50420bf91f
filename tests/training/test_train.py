import itertools
import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from dssd import Engine, InputError
from dssd.files import home
from dssd.model.checkpoint import Checkpoint
from dssd.pack.finding import user_folder
from dssd.pack.stored import Pack
from dssd.training import budget, corpus
from dssd.training import train as training
from dssd.training.stage import richest_in_answers
from dssd.training.train import train
from tests.tiny import in_transformers, save_model


@pytest.fixture(autouse=True)
def own_home(monkeypatch, tmp_path):
    monkeypatch.setenv("DSSD_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(corpus, "SHARD_TOKENS", 1000)


def interrupt(when):
    def progress(stage, fraction):
        if when(stage, fraction):
            raise KeyboardInterrupt

    return progress


def test_the_head_learns(pack):
    exits = Pack.load(pack).exits
    assert list(exits) == [0, 1]
    for fit in exits.values():
        assert fit.top_4 > fit.top_1 > 0.03  # guessing gets 0.003


def test_finished_shards_survive_a_stop_and_hold_the_models_states(folder):
    def shards():
        return {path: path.read_bytes() for path in home().glob("training/*/shard-*")}

    with pytest.raises(KeyboardInterrupt):
        train(folder, tokens=20_000, progress=interrupt(lambda *_: shards()))
    before = shards()
    train(folder, tokens=20_000, steps=1, keep_corpus=True)
    assert before.items() < shards().items()

    text = corpus.read_corpus(next(iter(before)).parent)[-1]
    states = in_transformers(folder)(text.ids[None], output_hidden_states=True).hidden_states
    expected = torch.nn.functional.rms_norm(states[1][0], (60,))
    torch.testing.assert_close(text.exits[1].float(), expected, atol=5e-3, rtol=0)


@pytest.mark.slow
def test_resumed_training_gives_the_same_head_and_the_model_finds_it(folder, tmp_path):
    size = {"tokens": 3000, "steps": 30, "device": "cpu"}
    late = interrupt(lambda stage, done: stage == "Training the head" and done > 0.9)
    with pytest.raises(KeyboardInterrupt):
        train(folder, progress=late, **size)
    assert Engine.load(folder).pack is None

    reports = []
    resumed, _ = train(folder, progress=lambda *report: reports.append(report), **size)
    assert next(r for r in reports if r[0] != "Reading the weights") == (
        "Training the head",
        25 / 30,
    )
    whole, _ = train(folder, out=tmp_path / "whole", **size)
    assert torch.equal(resumed.head.weights.to_final.weight, whole.head.weights.to_final.weight)
    assert Engine.load(folder).drafters == ("copy", "head", "phrase")
    assert not list(home().glob("training/*"))


@pytest.mark.slow
def test_each_stage_leaves_a_pack_drops_its_states_and_is_not_run_again(folder, monkeypatch):
    monkeypatch.setattr(training, "STAGE_TOKENS", 2000)
    size, reports = {"tokens": 6000, "steps": 6, "device": "cpu"}, []
    with pytest.raises(KeyboardInterrupt):
        train(folder, progress=interrupt(lambda stage, _: "stage 3 of 3" in stage), **size)
    early = Engine.load(folder).pack
    assert early.recipe["steps"] == 4
    assert len(list(home().glob("training/*"))) == 1
    assert not list(home().glob("training/*/shard-*"))

    pack, _ = train(folder, progress=lambda stage, _: reports.append(stage), **size)
    assert {stage[-7:] for stage in reports if "(" in stage} == {"3 of 3)"}
    assert pack.recipe["steps"] == 6
    before, after = ({ids.tobytes() for ids, _ in each.phrases.texts()} for each in (early, pack))
    assert before < after
    assert len(pack.phrases.ids) > 0.9 * pack.recipe["corpus_tokens"] >= 5400  # so none came twice
    assert not list(home().glob("training/*"))


def test_an_early_stage_does_not_replace_another_pack(folder, pack, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "STAGE_TOKENS", 2000)
    shutil.copytree(pack, out := tmp_path / "out")
    stop = interrupt(lambda stage, _: "stage 2" in stage)
    with pytest.raises(KeyboardInterrupt):
        train(folder, tokens=4000, steps=2, out=out, progress=stop)
    assert Pack.load(out).recipe == Pack.load(pack).recipe


def test_phrases_beyond_the_limit_keep_the_texts_that_are_richest_in_answers():
    roles = [0, 1, 1, 2], [0, 2, 2, 2], [0, 1, 2, 2]
    texts = [(np.full(4, number), np.array(each)) for number, each in enumerate(roles)]
    assert [ids[0] for ids, _ in richest_in_answers(texts * 2, 9)] == [1, 2]


def test_a_kept_corpus_with_fewer_layers_is_trained_on_and_extended(folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("dssd.training.stage.stored_layers", lambda depth: [1])
        before, _ = train(folder, tokens=3000, steps=1, keep_corpus=True)
    after, _ = train(folder, tokens=14_000, steps=4)
    assert list(before.head.weights.from_middle) == [1]
    assert after.recipe["corpus_tokens"] > before.recipe["corpus_tokens"]
    assert Engine.load(folder).generate("the cat", max_new_tokens=9, compare=True).identical


def test_an_unwritable_destination_is_refused_before_any_work(folder, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="Cannot write"):
        train(folder, out=tmp_path / "file" / "pack", progress=interrupt(lambda *_: True))


def test_a_second_run_for_one_model_is_refused_and_the_first_is_unharmed(folder, tmp_path):
    refusals = []

    def progress(stage, fraction):
        if stage == "Writing the corpus" and not refusals:
            with pytest.raises(InputError, match="Another `dssd train` is running") as caught:
                train(folder, out=tmp_path / "second", progress=interrupt(lambda *_: True))
            refusals.append(caught)

    assert Pack.load(train(folder, tokens=2000, steps=1, progress=progress)[1]).exits
    assert len(refusals) == 1


@pytest.mark.slow
def test_a_time_budget_ends_both_stages(folder, monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr(budget, "time", SimpleNamespace(monotonic=lambda: next(ticks)))
    pack, _ = train(folder, minutes=1)  # a second for each look at the clock
    assert 10 < pack.recipe["steps"] < 22
    assert pack.recipe["corpus_tokens"] < 30_000


def test_a_users_prompts_mark_their_pack_and_reach_no_other(folder, tmp_path):
    (file := tmp_path / "mine.txt").write_text("SECRET PLAN\n")
    secret = Engine.load(folder).tokenizer.encode("SECRET PLAN", add_special_tokens=False)

    def holds_secret(pack):
        return str(secret)[1:-1] in str(pack.phrases.ids.tolist())

    size = {"tokens": 3000, "steps": 1, "keep_corpus": True}
    mine, place = train(folder, prompts=file, **size)
    assert holds_secret(mine)
    assert json.loads((place / "pack.json").read_text())["private"]
    assert train(folder, out=tmp_path / "heir", start_from=folder, **size)[0].user_prompts
    other, _ = train(folder, out=tmp_path / "other", **size)
    assert not holds_secret(other)
    assert not other.user_prompts


@pytest.mark.slow
def test_a_head_starts_from_another_models(folder, pack, tmp_path):
    # With no record of its corpus, the same texts are written and held out again.
    replace(Pack.load(pack), recipe={}).save(user_folder(Checkpoint(folder)))
    before = Pack.load(pack).exits[0].top_4
    size = {"tokens": 20_000, "steps": 1, "out": tmp_path / "out", "start_from": folder}
    assert train(folder, **size)[0].exits[0].top_4 == pytest.approx(before, abs=0.03)

    # The same function with one idle layer more, which no pack of the first model fits.
    deeper = in_transformers(save_model(tmp_path / "deeper", num_hidden_layers=4))
    deeper.load_state_dict(in_transformers(folder).state_dict(), strict=False)
    deeper.model.layers[3].self_attn.o_proj.weight.zero_()
    deeper.model.layers[3].mlp.down_proj.weight.zero_()
    deeper.save_pretrained(tmp_path / "deeper")
    translated = train(tmp_path / "deeper", **size)[0].exits[0]
    assert translated.top_4 > 0.7 * before
    assert translated.sharpness > 0  # weak as it is, its logits point the right way
