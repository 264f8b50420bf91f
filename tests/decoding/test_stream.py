import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from dssd import InputError
from dssd.model.runner import Runner
from tests.tiny import PROMPT, Scripted, save_model


@pytest.mark.parametrize("limit", range(1, 11))
def test_a_perfect_drafter_stops_at_the_limit(engine, answer, limit):
    run = engine.generate(PROMPT, max_new_tokens=limit, drafters=[Scripted(answer)])
    assert (run.ids, run.finish_reason) == (answer[:limit], "length")


@pytest.mark.parametrize("listed", [False, True])
def test_an_end_token_inside_an_accepted_draft_ends_the_answer(load, tmp_path, answer, listed):
    end = [322, answer[2]] if listed else answer[2]
    engine = load(save_model(tmp_path, generation={"eos_token_id": end}))
    run = engine.generate(PROMPT, max_new_tokens=5, drafters=[Scripted(answer)])
    assert (run.ids, run.finish_reason) == (answer[:3], "stop")
    assert run.text == engine.tokenizer.decode(answer[:2])
    run = engine.generate(PROMPT, max_new_tokens=2, drafters=[Scripted(answer)])
    assert (run.ids, run.finish_reason) == (answer[:2], "length")


def test_the_context_ends_an_answer_and_refuses_a_prompt(load, folder, pack, engine, answer):
    size = len(engine.generate(PROMPT, max_new_tokens=1).prompt_ids)
    small = load(folder, pack=pack, max_context=size + 3)
    run = small.generate(PROMPT, drafters=["head", Scripted(answer)])
    assert (run.ids, run.finish_reason) == (answer[:3], "context")
    with pytest.raises(InputError, match=rf"has {size + 3} tokens.*context of {size + 3}"):
        small.generate(PROMPT + "!?!")


def test_nothing_of_one_request_is_drafted_in_the_next(engine):
    first, second = (engine.generate(PROMPT, max_new_tokens=60, drafters="copy") for _ in "ab")
    assert [r.drafted for r in first.rounds] == [r.drafted for r in second.rounds]


def test_a_prediction_is_copied_from_in_its_own_request_only(load, folder, answer, monkeypatch):
    engine = load(folder)
    before = engine.generate(PROMPT, max_new_tokens=40, drafters="copy")
    # A random model's text does not encode back to its ids.
    monkeypatch.setattr(engine.requests._encoder, "encode_prediction", lambda text: answer)
    run = engine.generate(PROMPT, max_new_tokens=40, drafters="copy", prediction="the answer")
    assert run.ids == answer
    assert run.stats["tau"] > 6 > 3 * before.stats["tau"]
    assert engine.generate(PROMPT, max_new_tokens=40, drafters="copy").sources == before.sources


def test_open_streams_do_not_disturb_each_other(engine, answer):
    ours, other = engine.stream(PROMPT, max_new_tokens=40), engine.stream("red fox")
    for _ in ours:
        next(other)
    assert ours.generation.ids == answer


def test_a_stream_may_move_between_threads_and_leaves_their_grad_mode_alone(load, folder, answer):
    stream = load(folder, kernels="reference").stream(PROMPT, max_new_tokens=40)
    while stream.generation is None:
        with ThreadPoolExecutor(1) as thread:  # grad mode belongs to a thread
            thread.submit(next, stream).result()
            assert thread.submit(torch.is_grad_enabled).result()
    assert stream.generation.ids == answer


def test_a_cancelled_or_dropped_stream_frees_its_cache(engine, answer, monkeypatch):
    monkeypatch.setattr(
        engine._workspaces, "_new_workspace", lambda: pytest.fail("a second cache was made")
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
