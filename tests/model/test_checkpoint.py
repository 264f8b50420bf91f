import json
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

from dssd import Engine, InputError
from dssd.model.checkpoint import Checkpoint
from tests.tiny import save_model


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "gpt2"}, "'gpt2' model"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "remote code"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"num_hidden_layers": 10**9}, r"needs [\d,]+ MB of memory, and [\d,]+ MB is free"),
        ({"hidden_act": "gelu"}, "'gelu'"),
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


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_cut_or_missing_file_is_an_input_error(copy, name):
    (copy / name).write_bytes((copy / name).read_bytes()[:200])
    with pytest.raises(InputError, match="copy"):
        Engine.load(copy)
    (copy / name).unlink()
    with pytest.raises(InputError, match="copy"):
        Engine.load(copy)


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


def test_a_lora_folder_is_told_to_merge_and_a_pickle_is_not_read(copy):
    (copy / "model.safetensors").rename(copy / "pytorch_model.bin")
    with pytest.raises(InputError, match="Only safetensors"):
        Engine.load(copy)
    (copy / "adapter_config.json").write_text("{}")
    with pytest.raises(InputError, match=r"LoRA adapter\. Merge it"):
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
