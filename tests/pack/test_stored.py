import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from dssd import Engine, InputError
from dssd.model.checkpoint import Checkpoint
from dssd.pack.finding import user_folder
from dssd.pack.stored import Exit, Pack
from tests.tiny import save_model


@pytest.fixture
def copy(pack, tmp_path):
    return shutil.copytree(pack, tmp_path / "pack")


def test_a_pack_does_not_record_where_its_model_was(folder, pack):
    assert Pack.load(pack).model["name"] == folder.name


def test_saving_over_a_pack_replaces_only_its_own_files(copy):
    (copy / "head-mine.safetensors").touch()
    old = Pack.load(copy)
    replace(old, head=replace(old.head, frequent=old.head.frequent[:9])).save(copy)
    assert len(Pack.load(copy).head.frequent) == 9
    assert len(list(copy.iterdir())) == 4


@pytest.mark.parametrize("kind", ["head", "phrases"])
def test_a_damaged_newer_or_missing_pack_names_the_cause(copy, kind):
    next(copy.glob(f"{kind}-*")).write_bytes(b"cut")
    with pytest.raises(InputError, match=f"{kind} file is damaged"):
        Pack.load(copy)
    (copy / "pack.json").write_text(json.dumps({"format": 4}))
    with pytest.raises(InputError, match="newer"):
        Pack.load(copy)
    with pytest.raises(InputError, match=r"pack\.json"):
        Pack.load(copy / "nowhere")


def test_a_named_pack_fits_a_fine_tune_but_not_other_shapes(pack, tmp_path):
    tuned = Engine.load(save_model(tmp_path / "tuned", seed=1), pack=pack)
    assert tuned.generate("one", max_new_tokens=20, compare=True).identical
    with pytest.raises(InputError, match="hidden_size is 60, not 48"):
        Engine.load(save_model(tmp_path / "other", hidden_size=48), pack=pack)


def test_packs_may_share_a_phrase_file_that_lies_beside_them(copy):
    expected, file = Pack.load(copy).phrases, next(copy.glob("phrases-*"))
    file.rename(copy.parent / file.name)
    assert Pack.load(copy).phrases.ids.tolist() == expected.ids.tolist()


def test_a_format_1_pack_opens_whole_and_still_drafts(load, folder, tmp_path):
    old = Path(__file__).parents[1] / "data" / "pack-format-1"
    fit = json.loads((old / "pack.json").read_text())["calibration"]
    Pack.load(old).save(tmp_path)
    for place in (old, tmp_path):
        engine = load(folder, pack=place)
        assert (engine.drafters, engine.exit_layer) == (("copy", "head"), 1)
        assert engine.pack.head.coverage == fit["coverage"]
        assert engine.pack.exits == {
            1: Exit(fit["sharpness"], fit["sharpness_ahead"], 0, 0.1591, 0.3428, 0.1496)
        }
        run = engine.generate("one two", max_new_tokens=200, drafters="head", compare=True)
        assert run.identical
        assert run.stats["tau"] > 1.15


def test_a_pack_is_borrowed_unless_it_is_private_and_can_be_named_by_its_model(
    load, folder, pack, tmp_path, monkeypatch
):
    monkeypatch.setenv("DSSD_HOME", str(tmp_path / "home"))
    tuned, own = save_model(tmp_path / "tuned", seed=1), user_folder(Checkpoint(folder))
    Pack.load(pack).save(own)
    assert (load(tuned).setup.pack_from, load(folder).setup.pack_from) == (folder.name, None)
    assert "head" in load(tuned, pack=folder).drafters
    assert load(tuned, pack="none").drafters == ("copy",)
    replace(Pack.load(pack), private=True).save(own)
    assert load(tuned).drafters == ("copy",)


def test_a_pack_comes_from_a_repository(load, folder, pack, tmp_path, monkeypatch):
    repository = tmp_path / "models--some--pack"
    shutil.copytree(pack, repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert load(folder, pack="some/pack").drafters == ("copy", "head", "phrase")
