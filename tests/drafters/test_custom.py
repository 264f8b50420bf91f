import sys

import numpy as np
import pytest
import torch

from dssd import Draft, InputError, Observes, open_run
from dssd.cli import main
from dssd.model.runner import Runner
from tests.tiny import PROMPT, Watcher, in_transformers

SOURCE = """
from dssd import Draft

class Twice:
    sources, costly = ("twice",), False
    def start(self, prompt_ids, sampler): ...
    def commit(self, ids): ...
    def propose(self, nodes): return [[Draft(n.token, 0.9, "twice")] for n in nodes]

class Clash(Twice):
    sources = ("copy",)
"""


class Quiet:
    sources, costly = ("own",), False

    def __init__(self, **changes):
        vars(self).update(changes)

    def start(self, prompt_ids, sampler): ...
    def commit(self, ids): ...
    def observe(self, verified): ...

    def propose(self, nodes):
        return [[] for _ in nodes]


def proposing(*draft):
    return {"propose": lambda nodes: [[Draft(*draft)] for _ in nodes]}


@pytest.mark.parametrize(
    ("changes", "mistake"),
    [
        ({"propose": lambda nodes: 1 / 0}, r"propose: ZeroDivisionError.*test_custom\.py, line"),
        ({"start": lambda: None}, "start: TypeError"),
        ({"commit": lambda ids: {}[0]}, "commit: KeyError"),
        ({"propose": lambda nodes: None}, "returned None, not a list for each"),
        ({"propose": lambda nodes: []}, "not a list for each"),
        ({"propose": lambda nodes: [Draft(1, 0.5, "own")]}, "for a node, not a list of drafts"),
        ({"propose": lambda nodes: [[5]]}, "5, which is not a Draft"),
        (proposing(323, 0.5, "own"), "token 323, and ids run from 0 to 322"),
        (proposing(-1, 0.5, "own"), "token -1"),
        (proposing(1.0, 0.5, "own"), "token 1.0"),
        (proposing(1, 1.5, "own"), "probability 1.5"),
        (proposing(1, float("nan"), "own"), "probability nan"),
        (proposing(1, 0.5, "other"), "source 'other'"),
        ({"sources": "own"}, "tuple of names"),
        ({"sources": ("model",)}, "tuple of names"),
        ({"observes": Observes(layers=(4,))}, "layer 4, and the model has 3"),
        ({"observes": 8}, "observes 8"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_mistake_is_named_with_its_drafter_and_the_engine_goes_on(
    engine, answer, changes, mistake
):
    with pytest.raises(InputError, match=f"drafter Quiet .*{mistake}"):
        engine.generate(PROMPT, drafters=["copy", Quiet(**changes)])
    assert engine.generate(PROMPT, max_new_tokens=9).ids == answer[:9]


def test_numbers_may_be_numpys_or_torchs(engine, answer):
    drafter = Quiet(**proposing(torch.tensor(answer[1]), np.float32(0.5), "own"))
    assert engine.generate(PROMPT, drafters=[drafter], max_new_tokens=3).sources[1] == "own"


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_a_drafter_sees_the_logits_and_states_of_transformers(load, folder, answer, kernels):
    watcher, other = Watcher(answer, reach=2, decoys=1), Quiet(observes=Observes(9, (2,)))
    engine = load(folder, kernels=kernels)
    run = engine.generate(PROMPT, drafters=[watcher, other], max_new_tokens=12, compare=True)
    assert run.identical
    assert len(watcher.seen) == len(run.rounds)
    watcher.assert_saw(in_transformers(folder), run)
    assert [seen.accepted for seen, _ in watcher.seen] == [each.path for each in run.rounds]


def test_drafters_that_do_not_ask_cost_no_observation(engine, answer, monkeypatch):
    engine.generate(PROMPT, drafters=[Watcher(answer)], max_new_tokens=3)
    observations, pick = [], Runner.pick
    monkeypatch.setattr(
        Runner, "pick", lambda *given: (pick(*given), observations.append(given[0].observation))[0]
    )
    engine.generate(PROMPT, drafters=["copy", Quiet()], max_new_tokens=3)
    assert set(observations) == {None}


@pytest.mark.parametrize("named", ["my_drafter:Twice", "my_drafter.py:Twice"])
def test_the_command_takes_one_from_the_working_directory(
    folder, tmp_path, monkeypatch, capsys, named
):
    (tmp_path / "my_drafter.py").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [*sys.path])
    start = ["generate", "one", "-m", str(folder), "--compare", "--save", "run.json", "--drafter"]
    assert main([*start, named, "--drafters", "none"]) == 0
    run = open_run("run.json")
    assert (run.possible_sources, run.identical) == (("twice", "model"), True)
    assert run.stats["drafted"]["twice"]
    assert "twice " in capsys.readouterr().err
    for wrong, cause in (
        ("Twice", "module:Class"),
        ("nowhere:Twice", "No module named 'nowhere'"),
        ("my_drafter:Thrice", "Thrice"),
        ("my_drafter:Clash", "has the source 'copy'"),
        ("builtins:dict", "lacks sources"),
    ):
        assert main([*start, wrong]) == 2
        assert cause in capsys.readouterr().err
