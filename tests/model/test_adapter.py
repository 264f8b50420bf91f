import json

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

from dssd import Engine, InputError
from dssd.kernels.layout import chain
from dssd.model.runner import Runner
from tests.tiny import FAMILIES, in_transformers, save_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
IDS = list(range(5, 25))
ADAPTERS = {
    "usual": ({}, {}),
    "patterns": (
        {},
        {
            "use_rslora": True,
            "rank_pattern": {"v_proj": 2},
            "alpha_pattern": {"1.self_attn.q_proj": 3},
        },
    ),
    "dora": ({}, {"use_dora": True, "target_modules": "all-linear"}),
    "embeddings": ({}, {"target_modules": ["embed_tokens", "lm_head", "up_proj"]}),
    "whole parts": ({"tie_word_embeddings": True}, {"modules_to_save": ["lm_head", "norm"]}),
    "tied": ({"tie_word_embeddings": True}, {"target_modules": ["embed_tokens", "q_proj"]}),
    "tied, all": ({"tie_word_embeddings": True}, {"target_modules": ["embed_tokens", "lm_head"]}),
    "gpt2": (FAMILIES["gpt2"], {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    "gpt_neox": (FAMILIES["gpt_neox"], {}),
    "olmo2": ({"family": "olmo2"}, {"target_modules": "all-linear"}),
}


def save_adapter(tmp_path, base={}, settings={}, tokens=None):  # noqa: B006 (neither is changed)
    model = in_transformers(save_model(tmp_path / "base", **base))
    if tokens:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    model = get_peft_model(model, LoraConfig(r=4, lora_alpha=8, **settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter", model


@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_equals_pefts_merged_model(load, tmp_path, kind):
    folder, _ = save_adapter(tmp_path, *ADAPTERS[kind])
    merged = PeftModel.from_pretrained(
        in_transformers(tmp_path / "base"), folder
    ).merge_and_unload()
    found = Runner(load(folder).model, 32).verify(chain(IDS, 0))
    np.testing.assert_allclose(found, merged(torch.tensor([IDS])).logits[0].detach(), atol=3e-4)


def test_an_adapter_may_add_tokens_and_borrows_its_bases_pack(load, tmp_path, pack):
    folder, model = save_adapter(tmp_path, tokens=330)
    engine, expected = load(folder, pack=pack), model(torch.tensor([[329, *IDS]])).logits[0]
    found = Runner(engine.model, 32).verify(chain([329, *IDS], 0))
    np.testing.assert_allclose(found, expected.detach(), atol=3e-4)
    assert engine.generate("one two", max_new_tokens=20, compare=True).identical
    assert (
        engine.model.checkpoint.fingerprint != load(tmp_path / "base").model.checkpoint.fingerprint
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"peft_type": "IA3"}, "'IA3' adapter"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"base_model_name_or_path": "/no/such/folder"}, "base of .*/no/such/folder"),
        ({"base_model_name_or_path": "narrow"}, "does not fit"),
        ({"base_model_name_or_path": "shallow"}, r"layers\.1.*its base lacks"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused_by_name(tmp_path, monkeypatch, change, cause):
    file = save_adapter(tmp_path)[0] / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    monkeypatch.chdir(tmp_path)
    save_model(tmp_path / "narrow", hidden_size=48)
    save_model(tmp_path / "shallow", num_hidden_layers=1)
    with pytest.raises(InputError, match=cause):
        Engine.load(file.parent)
