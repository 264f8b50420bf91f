from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from dssd import Engine, InputError
from dssd.kernels.cpu import CpuKernels
from dssd.kernels.cpu.torch_linear import TunedLinear
from dssd.kernels.layout import chain
from dssd.model.runner import Runner
from dssd.pack.stored import Pack
from dssd.training.train import train
from tests.tiny import FAMILIES, PROMPT, Scripted, Watcher, in_transformers, save_model

OTHERS = {
    "olmo2": {"family": "olmo2"},
    "mixtral": {"family": "mixtral", "sliding_window": 8, "intermediate_size": 80},
    "gemma2, two types of layer": {"family": "gemma2", "sliding_window": 7, "head_dim": 16},
    "llama with another activation": {"hidden_act": "relu"},
}


@pytest.mark.parametrize("model", OTHERS)
def test_drafting_past_any_window_gives_the_text_of_generate(load, tmp_path, model, caplog):
    engine = load(save_model(tmp_path, **OTHERS[model]))
    prompt = torch.tensor([engine.stream(PROMPT).request.prompt_ids])
    whole = in_transformers(tmp_path).generate(prompt, max_new_tokens=40, do_sample=False)
    answer = whole[0, prompt.shape[1] :].tolist()
    drafters = [Scripted(answer, decoys=1)]
    run = engine.generate(PROMPT, max_new_tokens=40, drafters=drafters, compare=True)
    assert (run.ids, run.identical, run.stats["tau"] > 2) == (answer, True, True)
    assert run.setup.kernels == "transformers"
    for said in (caplog.text, run.setup.notice):
        assert "slower" in said
        assert "within rounding" in said


def test_a_tuned_family_can_be_forced_onto_it_and_keeps_its_phrases(load, folder, pack, answer):
    engine = load(folder, pack=pack, kernels="transformers")
    assert engine.drafters == ("copy", "phrase")
    assert engine.generate(PROMPT, max_new_tokens=40).ids == answer
    engine.measure_batches()
    assert engine.setup.batch_seconds[-1][0] == 128
    with pytest.raises(InputError, match="no exit head"):
        engine.generate(PROMPT, drafters="head")
    engine.generate(PROMPT, max_new_tokens=5, drafters=[watcher := Watcher(answer)])
    assert sorted(watcher.seen[1][0].states) == [-1, 0, 1]


def test_training_gives_it_phrases_and_a_scorer_beside_a_draft_model(load, tmp_path):
    folder = save_model(tmp_path, family="olmo2", num_hidden_layers=1)
    train(folder, out=folder / "pack", tokens=3000, draft_model=folder, device="cpu")
    pack = Pack.load(folder / "pack")
    assert (pack.head, pack.scorer.kinds) == (None, ("copy", "phrase", "draft"))
    run = load(folder, pack=folder / "pack").generate(PROMPT, max_new_tokens=30, compare=True)
    assert (run.identical, run.stats["tau"] > 2) == (True, True)


DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"family": "bloom"}, "'bloom' model, which cannot verify a tree"),
        (
            {"family": "gpt_neo", "attention_types": [[["local"], 3]]},
            "'gpt_neo' model, which cannot verify a tree",
        ),
        ({"family": "mamba"}, "'mamba' model.* recurrent"),
        ({"family": "olmo2", **DYNAMIC}, "'dynamic' RoPE"),
    ],
    ids=lambda each: each["family"] if isinstance(each, dict) else "",
)
def test_what_cannot_verify_a_tree_is_refused_by_name(tmp_path, settings, cause):
    with pytest.raises(InputError, match=cause):
        Engine.load(save_model(tmp_path, **settings))


def test_longrope_caps_the_context_here_too(load, tmp_path):
    assert load(save_model(tmp_path, **FAMILIES["phi3"]), kernels="transformers").max_context == 512


@pytest.mark.parametrize(("family", "agrees"), [("olmo2", 1e-4), ("mixtral", 0.1)])
def test_bfloat16_weights_get_float32_sums_unless_experts_hold_them(load, tmp_path, family, agrees):
    original = in_transformers(
        save_model(tmp_path, family=family, hidden_size=96, intermediate_size=80)
    )
    original.bfloat16().save_pretrained(tmp_path)
    ids = list(range(5, 25))
    logits = Runner(load(tmp_path).model, 32).verify(chain(ids, 0))
    exact = in_transformers(tmp_path)(torch.tensor([ids])).logits[0].detach().numpy()
    assert np.median(abs(logits - exact)) < agrees * exact.std()


@pytest.mark.parametrize("shape", [(0, 37), (37,), (2, 5, 37)])
def test_a_tuned_layer_equals_pytorchs_at_any_shape_and_keeps_no_second_copy(shape):
    layer = torch.nn.Linear(37, 70).requires_grad_(False)
    tuned, x = TunedLinear(layer, CpuKernels()), torch.randn(*shape, 2)[..., 0]
    torch.testing.assert_close(tuned(x), layer(x))
    assert tuned.weight.untyped_storage().nbytes() == 4


def test_threads_that_share_a_tuned_layer_each_get_their_own_result():
    layer, given = torch.nn.Linear(256, 256).requires_grad_(False), torch.randn(400, 4, 256)
    with ThreadPoolExecutor(4) as pool:
        found = torch.stack(list(pool.map(TunedLinear(layer, CpuKernels()), given)))
    torch.testing.assert_close(found, layer(given))
