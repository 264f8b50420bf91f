import json
import shutil
import struct

import gguf
import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

from dssd import Engine, InputError
from dssd.bench.gguf_file import write_gguf
from dssd.kernels.layout import chain
from dssd.model.checkpoint import Checkpoint
from dssd.model.gguf.file import read_header
from dssd.model.runner import Runner
from dssd.training.train import train
from tests.tiny import FAMILIES, PROMPT, REAL_MODEL, Scripted, in_transformers, save_model

WIDE = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}  # whole blocks
SCALED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 32}
MODELS = {
    **FAMILIES,
    "llama 3": {
        "rope_parameters": SCALED
        | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    },
    "yarn": {"rope_parameters": SCALED | {"rope_type": "yarn", "beta_fast": 8.0}},
    "linear": {"rope_parameters": SCALED | {"rope_type": "linear"}, "attention_bias": True},
}


def convert(folder, rounding=None, name="model.gguf", **options):
    write_gguf(Checkpoint(folder), folder / name, rounding, **options)
    return folder / name


def rewrite(path, keys=(), tensors=(), **splitting):
    """With some keys or tensors replaced."""
    found, places = read_header(path)
    data = {n: (place.read(), place.type) for n, place in places.items()} | dict(tensors)
    found = {k: v for k, v in (found | dict(keys)).items() if not k.startswith("GGUF.")}
    writer = gguf.GGUFWriter(path, found.pop("general.architecture"), **splitting)
    for key, value in found.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (raw, type_) in data.items():
        vector = name in places and len(places[name].shape) == 1
        writer.add_tensor(
            name, raw[0] if vector else raw, raw_dtype=gguf.GGMLQuantizationType[type_]
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def logits(engine, ids):
    return Runner(engine.model, 128).verify(chain(ids, 0)).copy()


@pytest.fixture
def file(tmp_path):
    return convert(save_model(tmp_path, **WIDE), "Q8_0", "tiny-Q8_0.gguf")


@pytest.mark.parametrize("model", MODELS)
def test_a_converted_file_has_the_ids_and_logits_of_its_source(load, tmp_path, model):
    engine, source = load(convert(save_model(tmp_path, **MODELS[model]))), Checkpoint(tmp_path)
    assert (
        engine.stream(PROMPT).request.prompt_ids == load(tmp_path).stream(PROMPT).request.prompt_ids
    )
    if not model.startswith(("gpt", "gemma")):  # whose files hold their values in another form
        assert engine.model.checkpoint.fingerprint == source.fingerprint
    ids = np.random.default_rng(0).integers(0, 323, 60).tolist()
    expected = in_transformers(tmp_path)(torch.tensor([ids])).logits[0]
    np.testing.assert_allclose(logits(engine, ids), expected, atol=3e-4)


@pytest.mark.slow
def test_the_real_model_keeps_its_ids_and_borrows_its_pack_when_rounded(load, tmp_path, caplog):
    write_gguf(source := Checkpoint(REAL_MODEL), tmp_path / "m.gguf", "Q8_0", pre="smollm")
    engine = load(tmp_path / "m.gguf")
    # Not through transformers, which leaves out this file's splitting of digits.
    theirs = Tokenizer.from_file(str(source.folder.path / "tokenizer.json"))
    for text in ("Steps:\n\n1. Go\n2. Stop at 1234", "  two  spaces\t日本語 😀<|im_end|>it's"):
        assert engine.tokenizer.encode(text) == theirs.encode(text).ids
    run = engine.generate("How do bees make honey?", max_new_tokens=64, compare=True)
    assert (run.identical, run.setup.weights, run.setup.pack_from) == (True, "Q8_0", REAL_MODEL)
    assert run.stats["tau"] > 1.5
    assert "borrows" in caplog.text
    assert load(tmp_path / "m.gguf", pack=False).drafters == ("copy",)


@pytest.mark.parametrize("type_", ["Q8_0", "Q4_0"])
def test_rounding_at_load_is_the_rounded_file_and_drafting_keeps_its_ids(load, tmp_path, type_):
    path = convert(save_model(tmp_path, **WIDE), type_)
    ours, expanded = load(f"{tmp_path}:{type_}"), load(path, kernels="reference")
    ids = list(range(3, 43))
    np.testing.assert_array_equal(found := logits(ours, ids), logits(load(path), ids))
    assert np.linalg.norm(found - logits(expanded, ids)) < 0.05 * np.linalg.norm(found)
    for options in ({}, {"temperature": 0.8, "seed": 1}):
        answer = ours.generate(PROMPT, max_new_tokens=90, drafters=(), **options).ids
        drafted = ours.generate(
            PROMPT, max_new_tokens=90, drafters=[Scripted(answer, decoys=1)], **options
        )
        assert (drafted.ids, drafted.stats["tau"] > 2) == (answer, True)


def test_a_quantised_model_trains_a_pack(load, file, tmp_path):
    train(file, out=tmp_path / "pack", tokens=2000, steps=2, device="cpu")
    options = {"drafters": "head", "exit_layer": 1, "max_new_tokens": 40, "compare": True}
    assert load(file, pack=tmp_path / "pack").generate(PROMPT, **options).identical


def test_split_files_and_a_folders_type_name_the_same_model(load, file):
    expected = load(file).generate(PROMPT, max_new_tokens=9).ids
    rewrite(file, split_max_tensors=12)
    file.unlink()
    parts = sorted(file.parent.glob("*.gguf"))
    for name in (parts[0], parts[1], f"{file.parent}:q8_0"):
        assert load(name).generate(PROMPT, max_new_tokens=9).ids == expected
    with pytest.raises(InputError, match=r"no Q4_K_M file\. It has: Q8_0"):
        load(f"{file.parent}:Q4_K_M")
    parts[2].unlink()
    with pytest.raises(InputError, match=parts[2].name):
        load(parts[0])


def test_a_cached_repository_gives_its_file_by_type(load, file, tmp_path, monkeypatch):
    repository, commit = tmp_path / "hub" / "models--some--tiny-GGUF", "a" * 40
    for folder in ("refs", f"snapshots/{commit}"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    shutil.copy(file, repository / "snapshots" / commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert load("some/tiny-GGUF:Q8_0").setup.model == "some/tiny-GGUF:Q8_0"
    with pytest.raises(InputError, match="cannot be reached"):
        load("some/tiny-GGUF:Q4_K_M")


def test_another_type_is_expanded_and_says_so(load, file):
    raw = np.random.default_rng(0).integers(0, 256, (64 * 3, 18), np.uint8)
    raw[:, :2] = np.float16([1e-3]).view(np.uint8)
    rewrite(file, tensors={"blk.0.ffn_down.weight": (raw.reshape(64, -1), "IQ4_NL")})
    run = load(file).generate(PROMPT, max_new_tokens=9, compare=True)
    assert (run.identical, "IQ4_NL tensors are expanded" in run.setup.notice) == (True, True)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"general.architecture": "mamba"}, "'mamba' model"),
        ({"llama.expert_count": 8}, "llama.expert_count"),
        ({"llama.rope.dimension_count": 8}, "rope.dimension_count"),
        (
            {"llama.rope.scaling.type": "longrope", "llama.rope.scaling.factor": 2.0},
            "longrope|long_factor",
        ),
        ({"tokenizer.ggml.pre": "other"}, "pre-tokenizer 'other'"),
        ({"tokenizer.ggml.model": "bert"}, "'bert' tokenizer"),
        ({"llama.block_count": 2_000_000_000}, "2,000,000,000 layers"),
        ({"llama.embedding_length": 2**30}, "attn_output"),
        ({"llama.block_count": 2}, "the tensor blk.2"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_cannot_be_honoured_is_refused_by_name(file, keys, cause):
    rewrite(file, keys)
    with pytest.raises(InputError, match=cause):
        Engine.load(file)


def test_a_cut_off_foreign_or_lying_file_is_refused(file):
    whole, huge = file.read_bytes(), struct.pack("<Q", 2**62)
    tokens = whole.index(b"tokenizer.ggml.tokens") + len("tokenizer.ggml.tokens") + 8
    damaged = [whole[:size] for size in (0, 3, 20, 900, len(whole) // 2, len(whole) - 40)]
    damaged += [whole[:at] + huge + whole[at + 8 :] for at in (8, 16, 24, tokens, tokens + 8)]
    for data in (*damaged, json.dumps({"a": 1}).encode() * 9):
        file.write_bytes(data)
        with pytest.raises(InputError, match=r"tiny-Q8_0\.gguf"):
            Engine.load(file)
