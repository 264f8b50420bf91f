import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM

from dssd.drafters.tree import Node, Tree
from dssd.kernels import choose_kernels
from dssd.kernels.layout import chain
from dssd.model.checkpoint import Checkpoint
from dssd.model.runner import Runner, chunks
from dssd.model.transformer import Model
from dssd.training.train import train
from tests.tiny import FAMILIES, PROMPT, Scripted, in_transformers, save_model

SCALED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 128}
VARIANTS = {
    "float32": {},
    "bfloat16 tied": {"dtype": torch.bfloat16, "tie_word_embeddings": True},
    "float16 sharded": {"dtype": torch.float16, "shard": "40KB"},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "wide heads": {"head_dim": 72, "num_key_value_heads": 6},
    "linear": {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}},
    "yarn": {"rope_parameters": {"rope_type": "yarn", **SCALED}},
    "llama3": {
        "rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        | SCALED
    },
    **FAMILIES,
}


def runner_for(folder, kernels="auto"):
    return Runner(Model(Checkpoint(folder), choose_kernels("cpu", kernels)), 256)


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers_on_both_kernels(tmp_path, variant):
    save_model(tmp_path, **VARIANTS[variant])
    ids = np.random.default_rng(0).integers(0, 323, 150).tolist()
    expected = in_transformers(tmp_path)(torch.tensor([ids])).logits[0, 130:]
    for kernels in ("auto", "reference"):
        runner = runner_for(tmp_path, kernels)
        for layout in chunks(ids[:130]):
            runner.read(layout)
        np.testing.assert_allclose(runner.verify(chain(ids[130:], 130)), expected, atol=2e-4)


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "gemma3", "smollm3", "phi3", "granite"])
def test_a_family_runs_on_the_tuned_kernels_and_drafts_its_plain_text(load, tmp_path, family):
    engine = load(save_model(tmp_path, **FAMILIES[family]), max_context=90)
    answer = engine.generate(PROMPT, drafters=(), temperature=1, seed=0)
    run = engine.generate(PROMPT, drafters=[Scripted(answer.ids, decoys=1)], temperature=1, seed=0)
    assert (run.ids, run.finish_reason, run.stats["tau"] > 2) == (answer.ids, "context", True)
    assert run.setup.kernels.startswith("Numba")


@pytest.mark.parametrize("family", ["gpt2", "gemma3"])
def test_a_head_learns_another_family_and_exits_early(load, tmp_path, family):
    folder = save_model(tmp_path, **FAMILIES[family] | {"max_position_embeddings": 64})
    train(folder, out=folder / "pack", tokens=2000, steps=2, draft_model=folder, device="cpu")
    run = load(folder, pack=folder / "pack").generate("one", exit_layer=1, compare=True)
    assert (run.identical, run.finish_reason, run.stats["tau"] > 2) == (True, "context", True)


def test_longrope_caps_the_context_and_says_so(load, tmp_path, caplog):
    engine = load(save_model(tmp_path, **FAMILIES["phi3"]))
    assert engine.max_context == 512
    assert all("capped at 512" in said for said in (caplog.text, engine.setup.notice))


def test_gemma_3_loads_from_beside_its_model_for_images(tmp_path):
    text = Checkpoint(save_model(tmp_path, **FAMILIES["gemma3"])).config.to_dict()
    vision = dict.fromkeys(("hidden_size", "intermediate_size", "image_size", "patch_size"), 4)
    vision |= {"num_hidden_layers": 1, "num_attention_heads": 1}
    config = AutoConfig.for_model(
        "gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=1
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    expected = in_transformers(tmp_path)(torch.tensor([list(range(20))])).logits[0]
    np.testing.assert_allclose(
        runner_for(tmp_path).verify(chain(range(20), 0)), expected, atol=2e-4
    )


@pytest.fixture(
    scope="module", params=["float32", "mistral", "qwen2, one window", "gemma3", "gpt2"]
)
def runners(tmp_path_factory, request):
    folder = save_model(tmp_path_factory.mktemp("model"), **VARIANTS[request.param])
    return runner_for(folder), runner_for(folder), runner_for(folder, "reference")


@settings(max_examples=25)
@given(prefix=st.integers(0, 200), parents=st.lists(st.integers(0, 31), max_size=31))
def test_logits_are_the_same_bits_alone_in_a_prefill_and_in_any_tree(runners, prefix, parents):
    runner, alone, reference = runners
    text = np.random.default_rng(prefix).integers(0, 323, prefix + 1).tolist()
    nodes = [Node(text[-1])]
    for token, parent in enumerate(parents):
        nodes.append(nodes[-1 - parent % len(nodes)].child(token))
    tree = Tree(nodes, prefix)
    for layout in chunks(text[:-1]):
        runner.read(layout)
        reference.read(layout)
    logits = runner.verify(tree.layout()).copy()
    np.testing.assert_allclose(logits, reference.verify(tree.layout()), atol=2e-4)

    for position, token in enumerate(text):
        alone.read(chain([token], position))
    for row, node in enumerate(nodes):
        for depth, token in enumerate([text[-1], *node.path]):
            last = alone.verify(chain([token], prefix + depth))[0]
        np.testing.assert_array_equal(last, logits[row])

    # Keeping the last node's path leaves the cache as if the path had been read in place.
    path = [nodes[-1]]
    while path[0].parent:
        path.insert(0, path[0].parent)
    following = chain([7], prefix + len(path))
    for kept in (runner, reference):
        kept.keep([tree.slot(node) for node in path])
    np.testing.assert_array_equal(runner.verify(following), alone.verify(following))
    np.testing.assert_allclose(reference.verify(following), alone.verify(following), atol=2e-4)
