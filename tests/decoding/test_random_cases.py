"""A thousand seeded cases of model, prompt, options and drafters, each against plain decoding."""

import random

import pytest

from dssd.training.train import train
from tests.tiny import FAMILIES, PROSE, save_model

WORDS = [*PROSE.split(), "<|im_end|>", "\n", "green", "slime", "with", "crown"]
MODELS, CASES = [*FAMILIES, "llama", "words"], 112


def draw_options(rng, engine, text):
    maybe = {
        "temperature": rng.uniform(0.1, 1.5),
        "top_k": rng.randint(1, 30),
        "top_p": rng.random(),
        "repetition_penalty": rng.uniform(0.7, 1.5),
        "stop": rng.sample(["e", "at", " t", "one two", "é"], 2),
        "prediction": text,
        "reserved": "allow",
        "exit_layer": rng.choice(engine.exit_layers),
        "drafters": rng.sample(engine.drafters, rng.randint(1, 3)),
        "reuse_cache": False,
    }
    always = {"max_new_tokens": rng.randint(1, 60), "seed": rng.getrandbits(40)}
    return always | {name: value for name, value in maybe.items() if rng.random() < 0.35}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow_except("llama")
def test_no_case_differs_from_plain_decoding(load, items, tmp_path, name):
    rng = random.Random(name)
    folder = items if name == "words" else save_model(tmp_path, **FAMILIES.get(name, {}))
    _, pack = train(folder, out=tmp_path / "pack", tokens=2000, steps=2, device="cpu")
    engine, plain = (
        load(folder, pack=pack, draft_model=folder, max_context=200),
        load(folder, max_context=200),
    )
    words, text, drafted = [], "", 0
    for _ in range(CASES):
        # Prompts often share their start, so that caches are reused in part.
        words = [*words[: rng.randint(0, 8)], "red", *rng.choices(WORDS, k=rng.randint(0, 12))]
        prompt, options = " ".join(words), draw_options(rng, engine, text[:40])
        run = engine.generate(prompt, **options)
        alone = {"drafters": (), "exit_layer": "auto", "reuse_cache": False}
        expected = plain.generate(prompt, **options | alone)
        assert (run.ids, run.text) == (expected.ids, expected.text), (prompt, options)
        assert run.finish_reason == expected.finish_reason
        text, drafted = run.text, drafted + len(run.ids) - len(run.rounds)
    assert drafted > CASES
