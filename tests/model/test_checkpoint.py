import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants, snapshot_download
from safetensors.torch import load as load_tensors
from safetensors.torch import save_file
from transformers import AutoTokenizer

from dssd import Engine, InputError
from dssd.model.checkpoint import Checkpoint
from tests.tiny import REAL_MODEL, TEMPLATE, in_transformers, save_model


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, change):
    change(tensors := load_tensors((folder / "model.safetensors").read_bytes()))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def assert_answers_as_transformers(load, folder):
    run = (engine := load(folder)).generate("one two", max_new_tokens=12)
    expected = in_transformers(folder).generate(torch.tensor([run.prompt_ids]), max_new_tokens=12)
    assert [run.prompt_ids + run.ids] == expected.tolist()
    return engine


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "t5"}, "'t5' model"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "remote code"),
        ({"num_hidden_layers": 10**9}, r"needs [\d,]+ MB of memory, and [\d,]+ MB is free"),
        (
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
            "dynamic",
        ),
        ({"intermediate_size": 78}, r"calls for \[78, 60\]"),
        ({"num_hidden_layers": 4}, "no tensor model.layers.3"),
        ({"num_key_value_heads": 4}, "6 heads"),
        ({"hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(copy, change, cause):
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(InputError, match=cause):
        Engine.load(copy)


@pytest.mark.parametrize(
    "name",
    [
        *("config.json", "generation_config.json", "model.safetensors"),
        *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
    ],
)
@pytest.mark.parametrize(
    "damage", [lambda x: x[: len(x) // 2 + 5], lambda x: b"", lambda x: b"\xff"]
)
def test_a_damaged_file_is_named(copy, name, damage):
    (copy / "generation_config.json").write_text('{"top_k": 5, "top_p": 0.5}')
    (copy / name).write_bytes(damage((copy / name).read_bytes()))
    with pytest.raises(InputError, match=re.escape(name)):
        Engine.load(copy)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model*index.json", "*2-of-*"])
def test_a_missing_file_is_named(tmp_path, name):
    (file,) = save_model(tmp_path, shard="200KB", family="qwen2").glob(name)
    file.unlink()
    with pytest.raises(InputError, match=re.escape(file.name.removesuffix(".index.json"))):
        Engine.load(tmp_path)


@pytest.mark.parametrize("value", [float("nan"), -float("inf")])
@pytest.mark.parametrize("name", ["layers.1.self_attn.q_proj", "layers.0.input_layernorm", "norm"])
def test_a_weight_that_is_not_finite_is_named(copy, name, value):
    edit_weights(copy, lambda all_: all_[f"model.{name}.weight"].view(-1)[7].fill_(value))
    with pytest.raises(InputError, match=f"{name}.weight in model.safetensors .* NaN"):
        Engine.load(copy)


@pytest.mark.parametrize("options", [{}, {"temperature": 1, "top_p": 0.5, "top_k": 3}], ids=str)
def test_finite_weights_that_overflow_give_no_answer(copy, options):
    edit_weights(copy, lambda all_: all_["lm_head.weight"][9].fill_(3e38))
    edit_weights(copy, lambda all_: all_["model.norm.weight"].fill_(1e3))
    with pytest.raises(InputError, match="not finite"):
        Engine.load(copy).generate("one two", **options)


@pytest.mark.parametrize("named_by", ["eos_token", "template"])
def test_an_end_token_that_only_the_tokenizer_names_ends_the_answer(load, copy, named_by):
    whole = load(copy).generate("one two", max_new_tokens=9).ids
    tokenizer = AutoTokenizer.from_pretrained(copy)
    end = tokenizer.convert_ids_to_tokens(whole[3])
    if named_by == "eos_token":
        tokenizer.eos_token = end
    else:
        tokenizer.add_special_tokens({"additional_special_tokens": [end]})
        tokenizer.chat_template = TEMPLATE.replace("' ' if", f"{json.dumps(end)} if")
    tokenizer.save_pretrained(copy)
    run = load(copy).generate("one two", max_new_tokens=9)
    assert (run.ids, run.finish_reason) == (whole[: whole.index(whole[3]) + 1], "stop")


@pytest.mark.parametrize("named", [None, "model.safetensors.index.json"])
def test_among_leftover_files_the_weights_are_those_of_transformers(load, tmp_path, named):
    folder = save_model(tmp_path / "model", shard="40KB")
    shutil.copy(save_model(tmp_path / "newer", seed=1) / "model.safetensors", folder)
    edit_json(folder / "config.json", **({"transformers_weights": named} if named else {}))
    assert_answers_as_transformers(load, folder)


def test_an_index_cannot_name_a_file_outside_its_folder(tmp_path):
    folder = save_model(tmp_path, shard="40KB")
    edit_json(folder / "model.safetensors.index.json", weight_map={"a": "../x.safetensors"})
    with pytest.raises(InputError, match="outside its folder"):
        Engine.load(folder)


@pytest.mark.parametrize("saved", ["output only", "both", "both, differing", "without prefix"])
def test_tied_weights_load_however_they_were_saved(load, tmp_path, saved):
    def change(tensors):
        embedding = tensors["model.embed_tokens.weight"]
        if saved == "without prefix":
            tensors |= {n.removeprefix("model."): tensors.pop(n) for n in list(tensors)}
        elif saved == "output only":
            tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
        else:
            tensors["lm_head.weight"] = embedding.clone() if saved == "both" else embedding.flip(0)

    edit_weights(save_model(tmp_path, tie_word_embeddings=True), change)
    model = assert_answers_as_transformers(load, tmp_path).model
    assert (model.embedding is model.output) == (saved != "both, differing")


@pytest.mark.parametrize(("original", "context"), [(None, 2048), (256, 1024), (64, 512)])
def test_yarn_stretches_the_context(copy, original, context):
    scaling = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}
    scaling |= {"original_max_position_embeddings": original} if original else {}
    edit_json(copy / "config.json", rope_parameters=scaling)
    assert Engine.load(copy).max_context == context


def test_a_checkpoint_may_turn_top_k_off_and_set_min_p(load, copy):
    edit_json(copy / "generation_config.json", top_k=-1, min_p=1.0)
    engine, options = load(copy), {"max_new_tokens": 20, "seed": 1}
    greedy = engine.generate("one", **options).ids
    assert engine.generate("one", temperature=2, **options).ids == greedy
    assert engine.generate("one", temperature=2, min_p=0, **options).ids != greedy
    edit_json(copy / "generation_config.json", top_p="most")
    with pytest.raises(InputError, match=r"generation_config\.json.*top_p"):
        load(copy)


def test_a_fine_tune_with_a_new_token_takes_its_bases_pack_and_draft_model(
    load, folder, pack, tmp_path
):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    save_model(tmp_path, tokenizer=tokenizer, vocab_size=324)
    engine = load(tmp_path, draft_model=folder, pack=pack)
    for drafter in ("draft", "head"):
        run = engine.generate("a[PAD]", drafters=drafter, reserved="allow", compare=True)
        assert run.identical
        assert run.stats["drafted"][drafter]


@pytest.mark.slow
def test_the_files_that_a_space_preloads_are_enough_offline(tmp_path):
    readme = (Path(__file__).parents[2] / "README.md").read_text("utf-8")
    files = re.search(f"- {REAL_MODEL} (config.*)", readme)[1].split(",")
    whole = Path(snapshot_download(REAL_MODEL, allow_patterns=files))
    part = Path(snapshot_download(REAL_MODEL, allow_patterns=files[:-1], cache_dir=tmp_path))
    (part / files[-1]).symlink_to((whole / files[-1]).resolve())
    code = f"import dssd; print(dssd.Engine.load({REAL_MODEL!r}).generate('Hi').finish_reason)"
    offline = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", code], env=offline, text=True) == "stop\n"


def test_a_timeout_that_means_never_still_downloads(tmp_path):
    code = f"from dssd.model.hub import fetch_settings; print(fetch_settings({REAL_MODEL!r}))"
    never = {f"HF_HUB_{kind}_TIMEOUT": str(10**9) for kind in ("ETAG", "DOWNLOAD")}
    variables = {**os.environ, **never, "HF_HUB_CACHE": str(tmp_path)}
    folder = subprocess.check_output([sys.executable, "-c", code], env=variables, text=True)
    assert Path(folder.strip(), "config.json").is_file()


def test_a_name_that_is_neither_folder_nor_hub_id_says_so():
    with pytest.raises(InputError, match="no folder"):
        Engine.load("./no/such/folder")


def test_the_fingerprint_follows_the_weights_not_the_files(folder, tmp_path):
    assert Checkpoint(save_model(tmp_path / "a", shard="40KB")).fingerprint == (
        Checkpoint(folder).fingerprint
    )
    assert Checkpoint(save_model(tmp_path / "b", seed=1)).fingerprint != (
        Checkpoint(folder).fingerprint
    )


def test_a_generation_setting_that_we_lack_is_refused_unless_it_is_off(copy):
    (copy / "generation_config.json").write_text('{"num_beams": 1, "no_repeat_ngram_size": 3}')
    with pytest.raises(InputError, match="no_repeat_ngram_size"):
        Checkpoint(copy)
    (copy / "generation_config.json").write_text('{"num_beams": 1, "suppress_tokens": []}')
    assert Checkpoint(copy).end_ids == frozenset()


def test_a_pickle_is_not_read(copy):
    (copy / "model.safetensors").rename(copy / "pytorch_model.bin")
    with pytest.raises(InputError, match="Only safetensors"):
        Engine.load(copy)


def test_what_is_refused_needs_no_weights_and_their_size_is_known_without_them(copy):
    size = (copy / "model.safetensors").stat().st_size
    (copy / "model.safetensors").unlink()
    assert Checkpoint(copy).weight_bytes == pytest.approx(size, rel=0.02)
    with pytest.raises(InputError, match="MB of memory"):
        Engine.load(copy, max_memory=size // 2)


@pytest.mark.parametrize(
    ("status", "code", "cause"),
    [
        (401, "GatedRepo", "is gated.*hf auth login"),
        (404, "RepoNotFound", "Check the spelling"),
        (403, "", "answered 403"),
        (None, "", "cannot be reached"),
    ],
)
def test_what_the_hub_refuses_is_one_clear_line(monkeypatch, status, code, cause):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("Content-Length", "0")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hub) as hub, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        port = hub.server_port if status else deaf.getsockname()[1]
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{port}")
        with pytest.raises(InputError, match=cause) as caught:
            Engine.load("some/model")
        hub.shutdown()
    assert "\n" not in str(caught.value)
