import pytest
import torch

from dssd import Engine, InputError
from dssd.files import home
from dssd.pack import Pack
from dssd.training import corpus
from dssd.training.train import train
from tests.tiny import in_transformers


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
    accuracy = Pack.load(pack).held_out
    assert accuracy["top_4"] > accuracy["top_1"] > 0.1  # guessing gets 0.003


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
    torch.testing.assert_close(text.exit.float(), expected, atol=5e-3, rtol=0)


def test_resumed_training_gives_the_same_head_and_the_model_finds_it(folder, tmp_path):
    size = {"tokens": 3000, "steps": 30, "device": "cpu"}
    late = interrupt(lambda stage, done: stage == "Training the head" and done > 0.9)
    with pytest.raises(KeyboardInterrupt):
        train(folder, progress=late, **size)
    assert Engine.load(folder).pack is None

    reports = []
    resumed, _ = train(folder, progress=lambda *report: reports.append(report), **size)
    assert reports[0] == ("Training the head", 25 / 30)
    whole, _ = train(folder, out=tmp_path / "whole", **size)
    assert torch.equal(resumed.head.to_final.weight, whole.head.to_final.weight)
    assert Engine.load(folder).drafters == ("copy", "head")
    assert not list(home().glob("training/*"))


def test_an_unwritable_destination_is_refused_before_any_work(folder, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="Cannot write"):
        train(folder, out=tmp_path / "file" / "pack", progress=interrupt(lambda *_: True))
