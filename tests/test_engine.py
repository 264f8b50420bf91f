import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dssd import Engine, InputError
from tests.tiny import FAMILIES, PROMPT, Scripted, in_transformers, save_model


@given(
    prompt=st.text(min_size=1, max_size=60).filter(str.strip),
    drafters=st.sampled_from([None, ["copy"], ["head"], ["phrase"]]),
    options=st.fixed_dictionaries(
        {"max_new_tokens": st.integers(1, 80), "seed": st.integers(0, 2**70)},
        optional={
            "temperature": st.floats(0, 1.5),
            "top_k": st.integers(0, 9),
            "top_p": st.floats(0, 1),
            "min_p": st.floats(0, 1),
            "repetition_penalty": st.floats(0.5, 1.5),
            "exit_layer": st.sampled_from([0, 1]),
            "prediction": st.text(max_size=30),
            "stop": st.sampled_from(["e", ["at", "o"]]),
        },
    ),
)
def test_drafting_never_changes_the_text(engine, prompt, drafters, options):
    run = engine.generate(prompt, drafters=drafters, compare=True, **options)
    assert run.identical
    assert run.text == run.ar.text
    assert run.ar.stats["tau"] == 1
    assert len(run.sources) == len(run.ids) <= options["max_new_tokens"]


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_every_source_is_accepted_and_the_ids_are_those_of_transformers(
    load, folder, pack, kernels
):
    engine = load(folder, pack=pack, kernels=kernels)
    runs = [
        engine.generate(PROMPT, max_new_tokens=200, drafters=d) for d in (None, *engine.drafters)
    ]
    prompt = runs[0].prompt_ids
    expected = in_transformers(folder).generate(torch.tensor([prompt]), max_new_tokens=200)
    assert [prompt + run.ids for run in runs] == expected.tolist() * 4
    assert {s for run in runs for s in run.sources} == {"copy", "head", "star", "phrase", "model"}


def test_the_checkpoints_penalty_applies_in_a_branching_tree(load, tmp_path, answer):
    engine = load(save_model(tmp_path, generation={"repetition_penalty": 1.3}))
    prompt = engine.generate(PROMPT, max_new_tokens=1).prompt_ids
    output = in_transformers(tmp_path).generate(torch.tensor([prompt]), max_new_tokens=40)
    expected = output[0, len(prompt) :].tolist()
    run = engine.generate(PROMPT, max_new_tokens=40, drafters=[Scripted(expected, decoys=2)])
    assert run.ids == expected != answer
    assert run.stats["tau"] > 2
    assert engine.generate(PROMPT, max_new_tokens=40, repetition_penalty=1.0).ids == answer


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"device": "abacus"}, "abacus"), ({"max_context": 513}, "512"), ({"kernels": "x"}, "'x'")],
)
def test_bad_loading_options_are_refused(folder, options, cause):
    with pytest.raises(InputError, match=cause):
        Engine.load(folder, **options)


def test_a_sliding_window_with_many_rejections_equals_transformers(load, tmp_path):
    engine = load(save_model(tmp_path, **FAMILIES["mistral"]))
    prompt = engine.generate(PROMPT, max_new_tokens=1).prompt_ids
    output = in_transformers(tmp_path).generate(torch.tensor([prompt]), max_new_tokens=40)
    expected = output[0, len(prompt) :].tolist()
    run = engine.generate(PROMPT, max_new_tokens=40, drafters=[Scripted(expected, decoys=2)])
    assert run.ids == expected
    assert run.stats["drafted"]["draft"] > 3 * run.stats["by_source"]["draft"] > 40
