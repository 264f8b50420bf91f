import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dssd import Engine, InputError
from dssd.model.runner import Runner
from dssd.options import Options
from tests.tiny import FAMILIES, Scripted, in_transformers, save_model

PROMPT = "the cat sat on a mat and the cat ran"


@pytest.fixture(scope="module")
def answer(engine):
    return engine.generate(PROMPT, max_new_tokens=40, drafters=()).ids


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


@pytest.mark.parametrize("limit", range(1, 11))
def test_a_perfect_drafter_stops_at_the_limit(engine, answer, limit):
    run = engine.generate(PROMPT, max_new_tokens=limit, drafters=[Scripted(answer)])
    assert (run.ids, run.finish_reason) == (answer[:limit], "length")


def test_counts_are_those_worked_out_by_hand(engine, answer):
    run = engine.generate(PROMPT, max_new_tokens=11, drafters=[Scripted(answer, 3)], compare=True)
    assert [len(round_.ids) for round_ in run.rounds] == [1, 4, 4, 2]
    assert run.stats["tau"] == 10 / 3
    assert run.stats["by_source"] == {"model": 4, "draft": 7}
    assert (run.stats["passes"], run.ar.stats["passes"]) == (3, 10)
    assert run.decode_tokens_per_s == 10 / sum(round_.seconds for round_ in run.rounds[1:])
    assert run.timelines["dssd"][-1][0] == pytest.approx(run.stats["decode_seconds"])


@pytest.mark.parametrize("listed", [False, True])
def test_an_end_token_inside_an_accepted_draft_ends_the_answer(load, tmp_path, answer, listed):
    end = [322, answer[2]] if listed else answer[2]
    engine = load(save_model(tmp_path, generation={"eos_token_id": end}))
    run = engine.generate(PROMPT, max_new_tokens=5, drafters=[Scripted(answer)])
    assert (run.ids, run.finish_reason) == (answer[:3], "stop")
    assert run.text == engine.tokenizer.decode(answer[:2])
    run = engine.generate(PROMPT, max_new_tokens=2, drafters=[Scripted(answer)])
    assert (run.ids, run.finish_reason) == (answer[:2], "length")


def test_the_checkpoints_penalty_applies_in_a_branching_tree(load, tmp_path, answer):
    engine = load(save_model(tmp_path, generation={"repetition_penalty": 1.3}))
    prompt = engine.generate(PROMPT, max_new_tokens=1).prompt_ids
    output = in_transformers(tmp_path).generate(torch.tensor([prompt]), max_new_tokens=40)
    expected = output[0, len(prompt) :].tolist()
    run = engine.generate(PROMPT, max_new_tokens=40, drafters=[Scripted(expected, decoys=2)])
    assert run.ids == expected != answer
    assert run.stats["tau"] > 2
    assert engine.generate(PROMPT, max_new_tokens=40, repetition_penalty=1.0).ids == answer


def test_the_context_ends_an_answer_and_refuses_a_prompt(load, folder, pack, engine, answer):
    size = len(engine.generate(PROMPT, max_new_tokens=1).prompt_ids)
    small = load(folder, pack=pack, max_context=size + 3)
    run = small.generate(PROMPT, drafters=["head", Scripted(answer)])
    assert (run.ids, run.finish_reason) == (answer[:3], "context")
    with pytest.raises(InputError, match=rf"has {size + 3} tokens.*context of {size + 3}"):
        small.generate(PROMPT + "!?!")


def test_a_seed_gives_one_text_and_an_unseeded_run_records_its_own(engine):
    first = engine.generate(PROMPT, temperature=1, max_new_tokens=30)
    other = engine.generate(PROMPT, temperature=1, max_new_tokens=30, seed=first.seed + 1)
    again = engine.generate(PROMPT, temperature=1, max_new_tokens=30, seed=first.seed, drafters=())
    assert first.ids == again.ids != other.ids


def test_nothing_of_one_request_is_drafted_in_the_next(engine):
    first, second = (engine.generate(PROMPT, max_new_tokens=60, drafters="copy") for _ in "ab")
    assert [r.drafted for r in first.rounds] == [r.drafted for r in second.rounds]


def test_a_prediction_is_copied_from_in_its_own_request_only(load, folder, answer, monkeypatch):
    engine = load(folder)
    before = engine.generate(PROMPT, max_new_tokens=40, drafters="copy")
    # A random model's text does not encode back to its ids.
    monkeypatch.setattr(engine._encoder, "encode_prediction", lambda text: answer)
    run = engine.generate(PROMPT, max_new_tokens=40, drafters="copy", prediction="the answer")
    assert run.ids == answer
    assert run.stats["tau"] > 6 > 3 * before.stats["tau"]
    assert engine.generate(PROMPT, max_new_tokens=40, drafters="copy").sources == before.sources


def test_the_run_records_the_exit_layer_in_use(engine):
    runs = [engine.generate(PROMPT, max_new_tokens=4, exit_layer=at) for at in ("auto", 0, 1)]
    assert [run.exit_layer for run in runs] == [engine.exit_layer, 0, 1]


def test_open_streams_do_not_disturb_each_other(engine, answer):
    ours, other = engine.stream(PROMPT, max_new_tokens=40), engine.stream("red fox")
    for _ in ours:
        next(other)
    assert ours.generation.ids == answer


def test_a_stream_may_move_between_threads(engine, answer):
    stream = engine.stream(PROMPT, max_new_tokens=40)
    while stream.generation is None:
        with ThreadPoolExecutor(1) as thread:
            thread.submit(next, stream).result()
    assert stream.generation.ids == answer
    assert torch.is_grad_enabled()


def test_a_cancelled_or_dropped_stream_frees_its_cache(engine, answer, monkeypatch):
    monkeypatch.setattr(
        engine._kit, "_new_workspace", lambda: pytest.fail("a second cache was made")
    )
    stream = engine.stream(PROMPT, compare=True)
    next(stream)
    stream.cancel()
    assert (list(stream), stream.generation) == ([], None)
    next(engine.stream(PROMPT))
    assert engine.generate(PROMPT, max_new_tokens=40).ids == answer


def test_waiting_for_the_consumer_is_not_timed(engine, monkeypatch):
    clock, waited = time.perf_counter, 0
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + waited)
    stream = engine.stream(PROMPT, max_new_tokens=9, compare=True)
    marks = []
    for round_ in stream:
        waited += 1000
        marks.append(round_.plain)
    assert marks == [False] * len(stream.generation.rounds) + [True] * 9
    assert stream.generation.stats["decode_seconds"] < 1000
    assert stream.generation.ar.stats["decode_seconds"] < 1000


def test_figures_that_do_not_apply_are_none(engine):
    run = engine.generate(PROMPT, max_new_tokens=4)
    assert run.ar is run.speedup is run.identical is None
    assert engine.generate(PROMPT, max_new_tokens=1, compare=True).speedup is None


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


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"device": "abacus"}, "abacus"), ({"max_context": 513}, "512"), ({"kernels": "x"}, "'x'")],
)
def test_bad_loading_options_are_refused(folder, options, cause):
    with pytest.raises(InputError, match=cause):
        Engine.load(folder, **options)


def test_a_round_records_its_tree_its_path_and_what_was_rejected(engine, answer):
    drafter = Scripted([*answer[:3], 7, 8, 9], reach=4)
    round_ = engine.generate(PROMPT, max_new_tokens=8, drafters=[drafter]).rounds[1]
    assert [(g.id, g.parent) for g in round_.tree] == [
        (answer[1], 0),
        (answer[2], 1),
        (7, 2),
        (8, 3),
    ]
    assert (round_.path, [guess.id for guess in round_.rejected]) == ([0, 1, 2], [7, 8])
    assert round_.ids == tuple(answer[1:4])
    assert 0 < dict(round_.drafter_seconds)["draft"] < round_.draft_seconds < round_.seconds


def test_the_heads_four_candidates_are_recorded(engine):
    run = engine.generate(PROMPT, max_new_tokens=30, drafters=["head"])
    for round_ in run.rounds[1:-1]:
        said = round_.candidates[0]
        assert len(said) == 4
        assert (round_.sources[0] == "head") == (
            said[0].id == round_.ids[0] and len(round_.ids) > 1
        )


def test_a_piece_that_was_held_back_knows_its_token(engine):
    text = engine.generate(PROMPT, max_new_tokens=40).text
    run = engine.generate(PROMPT, max_new_tokens=40, stop=text[:9] + "\0\0", drafters=())
    places = [place for round_ in run.rounds for place in round_.places]
    assert (run.text, run.rounds[0].pieces, places[0]) == (text, (), 0)
    assert places == sorted(places)


def test_a_difference_is_recorded_with_its_place_and_logit_gap(load, folder, answer, monkeypatch):
    engine, pick = load(folder), Runner.pick_after
    firsts = iter([lambda *given: 5, pick])
    monkeypatch.setattr(Runner, "pick_after", lambda *given: next(firsts)(*given))
    run = engine.generate(PROMPT, max_new_tokens=3, compare=True)
    logits = in_transformers(folder)(torch.tensor([run.prompt_ids])).logits[0, -1]
    assert (run.identical, run.first_difference) == (False, 0)
    assert run.logit_gap == pytest.approx(float(logits[answer[0]] - logits[5]), abs=1e-3)


def test_a_follow_up_reads_only_what_is_new_and_gives_the_ids_of_a_fresh_run(
    load, folder, pack, monkeypatch
):
    engine, read, rows = load(folder, pack=pack, draft_model=folder), Runner.read, []
    turns = [{"role": "user", "content": PROMPT * 9}]
    first = engine.generate(turns, max_new_tokens=9, compare=True)
    turns += [{"role": "assistant", "content": "red fox"}, {"role": "user", "content": "one two"}]
    monkeypatch.setattr(
        Runner, "read", lambda r, layout: rows.append(len(layout)) or read(r, layout)
    )
    run = engine.generate(turns, max_new_tokens=30, compare=True)
    assert run.reused_tokens == run.ar.reused_tokens == len(first.prompt_ids)
    # For the answer, for its draft model and for the plain run.
    assert sum(rows) == 3 * (len(run.prompt_ids) - run.reused_tokens)
    fresh = engine.generate(turns, max_new_tokens=30, reuse_cache=False)
    assert (fresh.reused_tokens, fresh.ids, run.identical) == (0, run.ids, True)


def test_a_prefill_can_be_stopped_after_any_chunk_and_the_next_request_is_right(engine):
    expected = engine.generate(PROMPT * 20, max_new_tokens=9).ids
    stream = engine.stream(PROMPT * 20, reuse_cache=False)
    assert next(stream.steps) is None
    stream.cancel()
    assert (list(stream), 0 < stream.prefilled < 0.5) == ([], True)
    assert engine.generate(PROMPT * 20, max_new_tokens=9).ids == expected


def test_a_sliding_window_with_many_rejections_equals_transformers(load, tmp_path):
    engine = load(save_model(tmp_path, **FAMILIES["mistral"]))
    prompt = engine.generate(PROMPT, max_new_tokens=1).prompt_ids
    output = in_transformers(tmp_path).generate(torch.tensor([prompt]), max_new_tokens=40)
    expected = output[0, len(prompt) :].tolist()
    run = engine.generate(PROMPT, max_new_tokens=40, drafters=[Scripted(expected, decoys=2)])
    assert run.ids == expected
    assert run.stats["drafted"]["draft"] > 3 * run.stats["by_source"]["draft"] > 40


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
