import json
import shutil
from dataclasses import replace

import pytest

from dssd import Engine, InputError
from dssd.pack import Pack
from tests.tiny import save_model


@pytest.fixture
def copy(pack, tmp_path):
    return shutil.copytree(pack, tmp_path / "pack")


def test_a_pack_does_not_record_where_its_model_was(folder, pack):
    assert Pack.load(pack).model["name"] == folder.name


def test_saving_over_a_pack_replaces_only_its_own_files(copy):
    (copy / "head-mine.safetensors").touch()
    old = Pack.load(copy)
    replace(old, frequent=old.frequent[:9]).save(copy)
    assert len(Pack.load(copy).frequent) == 9
    assert len(list(copy.iterdir())) == 3


def test_a_damaged_newer_or_missing_pack_names_the_cause(copy):
    next(copy.glob("head-*")).write_bytes(b"cut")
    with pytest.raises(InputError, match="damaged"):
        Pack.load(copy)
    (copy / "pack.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(InputError, match="newer"):
        Pack.load(copy)
    with pytest.raises(InputError, match=r"pack\.json"):
        Pack.load(copy / "nowhere")


def test_a_named_pack_fits_a_fine_tune_but_not_other_shapes(pack, tmp_path):
    tuned = Engine.load(save_model(tmp_path / "tuned", seed=1), pack=pack)
    assert tuned.generate("one", max_new_tokens=20, compare=True).identical
    with pytest.raises(InputError, match="hidden_size is 60, not 48"):
        Engine.load(save_model(tmp_path / "other", hidden_size=48), pack=pack)
