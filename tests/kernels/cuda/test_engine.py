"""Whole generations, through the fixed buffers and padding that the graphs use."""

import sys

import numpy as np
import pytest
import torch

from dssd import Engine, InputError
from dssd.decoding.model_files import ModelFiles
from dssd.decoding.workspaces import Workspaces
from dssd.kernels import checked_triton, choose_kernels
from dssd.kernels.cuda import CudaKernels
from dssd.kernels.layout import chain
from dssd.model.checkpoint import Checkpoint
from dssd.model.runner import Runner
from dssd.model.transformer import Model
from dssd.planning.costs import PassCosts
from dssd.training.train import train
from tests import GPU
from tests.tiny import FAMILIES, FixedCosts, Scripted, Watcher, in_transformers, save_model

PROMPT, TOKENS = "the cat sat on a mat, the cat ran", 200 if GPU else 7
SHAPE = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.fixture(scope="module")
def small(kernels, tmp_path_factory):
    """A model, and a pack that is trained on the spot: on the GPU, if there is one."""
    folder = save_model(tmp_path_factory.mktemp("small"), torch.bfloat16, **SHAPE)
    options = {"tokens": 4000, "steps": 20, "device": kernels.device.type, "draft_model": folder}
    return folder, train(folder, out=folder / "pack", **options)[0]


@pytest.fixture(scope="module")
def engine(kernels, small):
    """Its rows cost nothing, so that trees are large and do not depend on timing."""
    checkpoint, free = Checkpoint(small[0]), PassCosts({64 if GPU else 6: 1e3}, 0.0)
    with pytest.MonkeyPatch.context() as patch:
        if not GPU:
            patch.setattr("dssd.engine.measure_costs", lambda runner: free)
        engine = Engine(ModelFiles(checkpoint, small[1], checkpoint), kernels, 512)
    engine.costs = FixedCosts(free.empty)
    return engine


@pytest.mark.parametrize(
    "options",
    [
        {"exit_layer": 1},
        {"temperature": 0.8, "seed": 3, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.3},
    ],
    ids=["greedy", "sampled"],
)
@pytest.mark.slow
def test_all_drafters_give_the_ids_of_plain_decoding_and_of_the_cpu(engine, small, options):
    run = engine.generate(PROMPT, max_new_tokens=TOKENS, compare=True, **options)
    assert run.identical
    assert run.stats["tau"] > 1.5
    on_cpu = Engine.load(small[0], device="cpu", pack=small[0] / "pack")
    assert run.ids[:20] == on_cpu.generate(PROMPT, max_new_tokens=TOKENS, **options).ids[:20]


@pytest.mark.parametrize(
    "family", FAMILIES if GPU else ["qwen2", "gemma3", "gpt2", "gpt_neox", "smollm3"]
)
@pytest.mark.slow_except("gpt2")
def test_each_family_has_the_logits_of_transformers(kernels, tmp_path, family):
    save_model(tmp_path, **FAMILIES[family], **({} if GPU else SHAPE))
    ids = np.random.default_rng(0).integers(0, 323, 96 if GPU else 12).tolist()
    runner = Runner(Model(Checkpoint(tmp_path), kernels), 96)
    runner.read(chain(ids[:-2], 0))
    expected = in_transformers(tmp_path)(torch.tensor([ids])).logits[0, -2:]
    np.testing.assert_allclose(runner.verify(chain(ids[-2:], len(ids) - 2)), expected, atol=2e-4)


@pytest.mark.slow
def test_the_example_model_trains_a_pack_and_describes_an_item(kernels, items, tmp_path):
    pack, _ = train(items, out=tmp_path, tokens=4000, steps=20, device=kernels.device.type)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dssd.engine.measure_costs", lambda runner: PassCosts({4: 1e3}, 0.0))
        engine = Engine(ModelFiles(Checkpoint(items), pack), kernels, 256)
    run = engine.generate("green slime with gold crown", max_new_tokens=40 if GPU else 4)
    assert run.text.startswith("this green slime wobbles")
    assert not GPU or run.text.endswith("its gold crown once belonged to a forgotten king")


@pytest.mark.slow
def test_a_round_waits_once_for_its_pass_and_captures_nothing(engine):
    gpu, answer = engine.model.kernels.gpu, engine.generate("hi", max_new_tokens=4, drafters=[]).ids
    captures = gpu.captures
    stream = engine.stream("hi", max_new_tokens=4, drafters=[Scripted(answer, reach=1, decoys=1)])
    ids, before = [*next(stream).ids], gpu.round_trips
    rounds = list(stream)
    assert ids + [token for round_ in rounds for token in round_.ids] == answer
    assert (gpu.round_trips - before, gpu.captures) == (len(rounds), captures)
    assert len(rounds) == 2


@pytest.mark.slow
def test_a_schema_and_the_answers_penalties_give_the_ids_of_the_cpu(kernels, tmp_path):
    pytest.importorskip("llguidance")
    save_model(tmp_path, eos_token_id=2, generation={"eos_token_id": 2}, **SHAPE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dssd.engine.measure_costs", lambda runner: PassCosts({6: 1e3}, 0.0))
        engine = Engine(ModelFiles(Checkpoint(tmp_path)), kernels, 256)
    schema = {"properties": {"cat": {"type": "string"}}, "required": ["cat"], "type": "object"}
    options = {"json_schema": schema, "frequency_penalty": 1.0, "logprobs": 1, "seed": 0}
    options |= {"temperature": 0.7, "max_new_tokens": 60 if GPU else 9}
    run, on_cpu = engine.generate("hi", **options), Engine.load(tmp_path, device="cpu")
    assert run.ids == on_cpu.generate("hi", drafters=(), **options).ids
    assert "grammar" in run.sources


def test_a_quantised_model_runs_expanded(kernels, tmp_path):
    pytest.importorskip("gguf")
    save_model(tmp_path, **SHAPE, hidden_size=64, intermediate_size=96)
    checkpoint, layout = Checkpoint(f"{tmp_path}:Q4_0"), chain([5, 6, 7], 0)
    both = kernels, choose_kernels("cpu", "reference")
    found, expected = (Runner(Model(checkpoint, each), 8).verify(layout) for each in both)
    np.testing.assert_allclose(found, expected, atol=0.02)


@pytest.mark.slow
def test_a_drafter_can_observe_logits_and_states(engine, small):
    answer = engine.generate("hi", max_new_tokens=3, drafters=[]).ids
    run = engine.generate("hi", max_new_tokens=3, drafters=[watcher := Watcher(answer, decoys=1)])
    assert (run.ids, len(watcher.seen)) == (answer, len(run.rounds))
    watcher.assert_saw(in_transformers(small[0]), run)


@pytest.mark.slow
def test_the_kernels_pass_their_own_check(kernels):
    assert isinstance(checked_triton.__wrapped__(kernels.device), CudaKernels)


@pytest.mark.parametrize("fault", ["absent", "rounded"])
@pytest.mark.slow
def test_kernels_that_fail_give_way_and_log_and_setup_say_so(
    kernels, small, monkeypatch, caplog, fault
):
    if fault == "absent":
        monkeypatch.setitem(sys.modules, "dssd.kernels.cuda", None)
    else:
        fetch = type(kernels.gpu).fetch
        monkeypatch.setattr(
            type(kernels.gpu), "fetch", lambda gpu, xs: fetch(gpu, [x.half().to(x) for x in xs])
        )
    engine = Engine(
        ModelFiles(Checkpoint(small[0])), checked_triton.__wrapped__(kernels.device), 64
    )
    assert engine.generate("hi", max_new_tokens=3).ids
    for said in (caplog.text, engine.setup.notice):
        assert "The Triton kernels cannot be used" in said
        assert fault == "absent" or "logits are off" in said


def test_running_out_of_memory_is_a_clear_error_and_the_engine_goes_on(engine, monkeypatch):
    def too_much(workspaces):
        if GPU:
            torch.empty(2**40, device="cuda")
        raise torch.OutOfMemoryError

    first = engine.stream("hi", max_new_tokens=1, drafters=[])
    token = next(first).ids  # it holds the only cache
    monkeypatch.setattr(Workspaces, "_new_workspace", too_much)
    with pytest.raises(InputError, match="GPU has too little free memory"):
        engine.generate("hi")
    first.close()
    assert engine.generate("hi", max_new_tokens=1, drafters=[]).ids == list(token)
