import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dssd.drafters.tree import Node, Tree
from dssd.kernels import choose_kernels
from dssd.kernels.layout import chain
from dssd.model.checkpoint import Checkpoint
from dssd.model.runner import Runner, chunks
from dssd.model.transformer import Model
from tests.tiny import FAMILIES, in_transformers, save_model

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


@pytest.fixture(scope="module", params=["float32", "mistral", "qwen2, one window", "qwen3"])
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
