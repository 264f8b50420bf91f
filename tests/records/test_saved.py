import copy
import json
import random
from pathlib import Path

import pytest

import static
from dssd import InputError, open_run, save_run
from dssd.records import saved
from dssd.records.saved import from_json, to_json
from render.views import view

FORMAT_1 = Path(__file__).parents[1] / "data" / "run-format-1.json"


def test_a_run_comes_back_equal(engine, tmp_path):
    options = {"temperature": 0.5, "seed": 2**70, "stop": "\0x", "prediction": "red fox"}
    run = engine.generate("é \0 <s>", max_new_tokens=40, compare=True, **options)
    save_run(run, tmp_path / "run.json")
    assert open_run(tmp_path / "run.json") == run


def test_a_format_1_run_opens_whole():
    run = open_run(FORMAT_1)
    assert run.text.startswith("The library will be closed on Monday")
    assert (run.identical, run.exit_layer, run.setup.threads) == (True, 4, 2)
    old, new = json.loads(FORMAT_1.read_bytes()), json.loads(to_json(run))
    for round_ in (*new["run"]["rounds"], *new["run"]["ar"]["rounds"]):
        del round_["withheld"], round_["origins"]
        del round_["logprobs"], round_["content"], round_["tool_calls"]
    for each in (new["run"], new["run"]["ar"]):
        del each["setup"]["weights"], each["setup"]["pack_from"], each["alone"]
        del each["setup"]["chat"], each["setup"]["batch_seconds"]
    assert new == old


def assert_each_copy_has_its_origin(run):
    prompt, copies = [token.id for token in run.inputs.tokens], 0
    rest = {"prompt": [], "answer": run.ids, "prediction": [t.id for t in run.inputs.prediction]}
    origins = [o for r in run.rounds for o in r.origins or [None] * len(r.ids)]
    for at, (source, origin) in enumerate(zip(run.sources, origins, strict=True), len(prompt)):
        assert (source == "copy") == (origin is not None)
        if origin:
            place, copies = origin.place + len(prompt) * (origin.part != "prompt"), copies + 1
            there = (prompt + rest[origin.part])[place - origin.matched : place + 1]
            assert there == (prompt + run.ids)[at - origin.matched : at + 1]
    assert copies > 5


def test_copied_tokens_have_their_origins_in_new_runs_and_in_older_ones(engine):
    assert_each_copy_has_its_origin(open_run(FORMAT_1))
    assert_each_copy_has_its_origin(engine.generate("one two", drafters="copy", max_new_tokens=300))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_run_that_an_editor_saved_again_is_the_same(encoding):
    text = json.dumps(json.loads(FORMAT_1.read_bytes()), indent=1, ensure_ascii=False)
    assert from_json(text.replace("\n", "\r\n").encode(encoding)) == open_run(FORMAT_1)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"format":1', '"format":2', "format 2, which needs a newer DSSD"),
        *(('"format":1', f'"format":{x}', "its format is") for x in ("0", "-1", '"1"', "true")),
        ('"kind":"dssd-run"', '"kind":1', "no saved run"),
        ('"rounds":[', '"rounds":[[', "damaged"),
        ('"seconds":', '"seconds":NaN,"x":', r"damaged at run\.rounds\.0\.seconds"),
        ('"seconds":', '"seconds":-', "parts of round 0"),
        ('"texts":["', '"texts":["\\ud800', "damaged"),
    ],
)
def test_a_damaged_or_newer_file_gets_a_clear_message(old, new, cause):
    with pytest.raises(InputError, match=cause):
        from_json(FORMAT_1.read_text("utf-8").replace(old, new, 1).encode())


def test_an_oversized_or_missing_file_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(saved, "MAX_BYTES", 10_000)
    with pytest.raises(InputError, match=r"limit is 0\.01"):
        open_run(FORMAT_1)
    with pytest.raises(InputError, match="Cannot read"):
        open_run(tmp_path / "none.json")


def test_any_one_changed_value_is_refused_or_can_be_shown():
    rng, whole, refused = random.Random(0), json.loads(FORMAT_1.read_bytes()), 0
    for run in (whole["run"], whole["run"]["ar"]):
        del run["rounds"][3:]
    for _ in range(600):
        part = changed = copy.deepcopy(whole)
        key = "run"
        while isinstance(part[key], list | dict) and part[key] and rng.random() < 0.8:
            part = part[key]
            key = rng.choice(list(part) if isinstance(part, dict) else range(len(part)))
        part[key] = rng.choice([None, 0, -1, 1e308, 1e-320, 10**400, "", "<img>", [], {}, True])
        try:
            run = from_json(json.dumps(changed).encode())
        except InputError:
            refused += 1
        else:
            assert "<img" not in "".join(view(run)["slots"].values())
    assert 100 < refused < 500


def test_each_example_has_a_compared_recording_of_its_own_prompt():
    for example in static.examples().values():
        run = from_json(static.read(example["recording"]).encode())
        assert run.inputs.messages == (("user", example["prompt"]),)
        assert run.identical
        assert run.setup.device
