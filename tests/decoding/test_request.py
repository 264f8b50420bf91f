import numpy as np
import pytest

from dssd import InputError
from dssd.decoding.options import Options
from tests.tiny import PROMPT


def test_a_seed_gives_one_text_and_an_unseeded_run_records_its_own(engine):
    first = engine.generate(PROMPT, temperature=1, max_new_tokens=30)
    other = engine.generate(PROMPT, temperature=1, max_new_tokens=30, seed=first.seed + 1)
    again = engine.generate(PROMPT, temperature=1, max_new_tokens=30, seed=first.seed, drafters=())
    assert first.ids == again.ids != other.ids


def test_the_run_records_the_exit_layer_in_use(engine):
    runs = [engine.generate(PROMPT, max_new_tokens=4, exit_layer=at) for at in ("auto", 0, 1)]
    assert [run.exit_layer for run in runs] == [engine.exit_layer, 0, 1]


@pytest.mark.parametrize(
    "options",
    [
        {"max_new_tokens": 0},
        {"max_new_tokens": 2.5},
        {"max_new_tokens": True},
        {"temperature": -1},
        {"temperature": float("nan")},
        {"temperature": "hot"},
        {"top_k": -1},
        {"top_p": 1.5},
        {"repetition_penalty": 0},
        {"seed": 0.5},
        {"stop": [""]},
        {"stop": 3},
        {"exit_layer": 7},
        {"exit_layer": True},
        {"prediction": 3},
        {"prediction": "\ud800"},
        pytest.param({"prediction": "x!" * 300}, id="long prediction"),
        {"chat_template_kwargs": 3},
        {"reserved": "maybe"},
        {"reserved": ["<none>"]},
        {"reserved": 3},
        {"compare": "no"},
        pytest.param({"stop": ["x"] * 257}, id="many stops"),
        {"temprature": 1},
    ],
    ids=str,
)
def test_a_bad_option_is_refused_by_name_before_any_round(engine, options):
    with pytest.raises(InputError, match=next(iter(options))):
        engine.stream(PROMPT, **options)


def test_a_model_without_a_pack_copies_and_says_how_to_get_a_head(load, folder):
    engine = load(folder)
    assert engine.generate(PROMPT, max_new_tokens=2).possible_sources == ("copy", "model")
    with pytest.raises(InputError, match="dssd train"):
        engine.stream(PROMPT, drafters=["head"])
    with pytest.raises(InputError, match="'guess' is not a drafter"):
        engine.stream(PROMPT, drafters=["guess"])


def test_a_huge_prompt_is_refused_before_it_is_tokenized(engine):
    with pytest.raises(InputError, match="9,000,000 characters, and the limit is 500,000"):
        engine.stream("ab " * 3_000_000)


@pytest.mark.parametrize("name", [n for n in Options.model_fields if n != "prediction"])
@pytest.mark.parametrize("huge", ["x" * 4_000_000, ["x" * 2000] * 2000, 10**5000], ids=type)
def test_an_error_about_a_huge_option_is_short(engine, name, huge):
    with pytest.raises(InputError, match=name.removesuffix("s")) as caught:
        engine.stream(PROMPT, **{name: huge})
    assert len(str(caught.value)) < 400


def test_numpys_numbers_are_options_too(engine):
    options = {"max_new_tokens": np.int64(3), "temperature": np.float32(0.5), "seed": np.uint8(1)}
    assert len(engine.generate(PROMPT, **options).ids) == 3


def test_a_prompt_of_ids_refuses_what_only_a_template_could_use(engine):
    tool = {"type": "function", "function": {"name": "f"}}
    required = {"tools": [tool], "tool_choice": "required"}
    for options in ({"chat_template_kwargs": {"enable_thinking": False}}, required):
        with pytest.raises(InputError, match="ids has no template"):
            engine.stream([5, 6], **options)
