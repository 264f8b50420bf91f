import json
import shutil

import pytest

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
