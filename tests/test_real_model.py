"""SmolLM2-135M-Instruct with its shipped pack. The first run downloads 270 MB."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import dssd
from dssd.pack.shipped import SHIPPED_MODELS
from dssd.pack.stored import Pack
from tests.tiny import REAL_MODEL, in_transformers

PROMPT = "Repeat this and then explain it: A rolling stone gathers no moss. 日本語 😀"


@pytest.fixture(scope="module")
def real(load):
    return load(REAL_MODEL)


def test_it_writes_what_transformers_writes_in_fewer_passes(real):
    run = real.generate(PROMPT, max_new_tokens=64, compare=True)
    messages = [{"role": "user", "content": PROMPT}]
    inputs = real.tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    prompt = torch.tensor([inputs["input_ids"]])
    expected = in_transformers(REAL_MODEL).generate(prompt, max_new_tokens=64)[0].tolist()
    assert run.prompt_ids + run.ids == expected
    assert run.identical
    assert run.text == real.tokenizer.decode(run.ids, skip_special_tokens=True)
    assert run.stats["tau"] > 1.5


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_the_shipped_head_drafts_well_alone(real, temperature):
    options = {"temperature": temperature, "seed": 1, "max_new_tokens": 96}
    run = real.generate("How do bees make honey?", drafters=["head"], compare=True, **options)
    assert run.identical
    assert set(run.sources) == {"head", "star", "model"}
    assert run.stats["tau"] > 1.4


def test_a_prediction_speeds_up_the_answer_however_it_was_saved(real):
    prompt, options = "List some uses of bamboo.", {"max_new_tokens": 96}
    usual = real.generate(prompt, **options)
    saved = "\ufeff" + usual.text.replace("\n", "\r\n")
    run = real.generate(prompt, prediction=saved, **options)
    assert "\n" in usual.text
    assert run.ids == usual.ids
    assert run.stats["tau"] > max(6, 1.5 * usual.stats["tau"])


def test_each_offered_model_ships_with_a_whole_pack_and_all_fit_in_40_mb():
    folder = Path(dssd.__file__).parent / "packs"
    packs = [Pack.load(manifest.parent) for manifest in folder.glob("*/pack.json")]
    assert sorted(pack.model["name"] for pack in packs) == sorted(SHIPPED_MODELS)
    for pack in packs:
        assert list(pack.exits) == [0, 2, 4, 8]
        assert len(pack.phrases.ids) > 1_000_000
        assert not pack.user_prompts
    assert sum(file.stat().st_size for file in folder.rglob("*.*")) < 40e6


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's count of the peak")
@pytest.mark.slow
def test_the_memory_estimate_is_within_15_percent_of_the_peak(real):
    code = f"""
import psutil, dssd.engine
from transformers import AutoTokenizer, LlamaConfig
before = psutil.Process().memory_info().rss
engine = dssd.Engine.load({REAL_MODEL!r}, device="cpu", max_context=1500)
engine.generate("word " * 1450)
peak = open("/proc/self/status").read().split("VmHWM:")[1].split()[0]
print(engine.memory / (1024 * int(peak) - before))"""
    assert 0.85 < float(subprocess.check_output([sys.executable, "-c", code])) < 1.15
