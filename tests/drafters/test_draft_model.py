import json

import pytest

from dssd import InputError
from dssd.training.train import train
from tests.tiny import save_model

PROMPT = "the cat sat on a mat and the cat ran"


@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize("temperature", [0, 0.8])
def test_a_model_drafting_for_itself_is_nearly_always_right(load, folder, kernels, temperature):
    engine = load(folder, draft_model=folder, kernels=kernels)
    options = {"temperature": temperature, "seed": 1, "max_new_tokens": 150}
    run = engine.generate(PROMPT, drafters="draft", compare=True, **options)
    assert run.identical
    assert sum(len(round_.ids) > 1 for round_ in run.rounds) > 0.9 * run.stats["passes"]
    assert set(run.sources) == {"draft", "model"}


@pytest.mark.parametrize(("size", "draft_size"), [(323, 900), (900, 323)])
def test_output_sizes_may_differ_either_way(load, tmp_path, size, draft_size):
    small = save_model(tmp_path / "small", vocab_size=draft_size)
    engine = load(save_model(tmp_path / "large", vocab_size=size), draft_model=small)
    run = engine.generate(PROMPT, max_new_tokens=80, drafters="draft", compare=True)
    assert run.identical
    assert run.stats["drafted"]["draft"]
    assert (max(run.ids) >= 323) == (size > 323)


def test_a_draft_model_with_a_shorter_context_drops_out(load, folder, tmp_path):
    engine = load(folder, draft_model=save_model(tmp_path, max_position_embeddings=48))
    run = engine.generate(PROMPT, max_new_tokens=150, drafters="draft", compare=True)
    assert run.identical
    assert "draft" in run.sources[:20]
    assert set(run.sources[70:]) == {"model"}
    assert set(engine.generate(PROMPT * 9, drafters="draft", max_new_tokens=9).sources) == {"model"}


def test_another_tokenizer_of_equal_size_is_refused(load, folder, tmp_path):
    file = save_model(tmp_path) / "tokenizer.json"
    tokenizer = json.loads(file.read_bytes())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    file.write_text(json.dumps(tokenizer))
    with pytest.raises(InputError, match="tokenizer differs"):
        load(folder, draft_model=tmp_path)


def test_a_pack_brings_its_draft_model_unless_that_is_turned_off(load, folder, tmp_path):
    train(folder, out=tmp_path, tokens=2000, steps=1, draft_model=folder)
    engine = load(folder, pack=tmp_path)
    assert engine.drafters == engine.pack.scorer.kinds == ("copy", "head", "phrase", "draft")
    with pytest.raises(InputError, match="without a draft model"):
        load(folder, pack=tmp_path, draft_model=False).stream(PROMPT, drafters="draft")
