"""One request from prefill to finish: its runs, their limits, and their record."""

import threading
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from dssd.decode import first_round, next_round
from dssd.drafters.costs import PassCosts
from dssd.drafters.panel import Panel
from dssd.drafters.planner import Planner
from dssd.generation import FinishReason, Generation, Round
from dssd.kernels.layout import POSITION
from dssd.model.runner import Runner, chunks
from dssd.sampling import Sampler
from dssd.text.transcript import Transcript


@dataclass(frozen=True)
class Request:
    prompt_ids: list[int]
    max_new_tokens: int
    context: int
    sampler: Sampler
    stops: Sequence[str]
    compare: bool
    possible_sources: tuple[str, ...]
    exit_layer: int | None


# Lends a cache, and a planner with the request's drafters.
Lease = Callable[[], AbstractContextManager[tuple[Runner, Planner]]]


@dataclass
class _Shared:
    """What a stream shares with its generator. Holding the stream itself would make a cycle, and
    a dropped stream would then keep its cache until the next garbage collection."""

    cancelled: threading.Event
    generation: Generation | None = None
    prefilled: float = 0.0


class Stream:
    """An iterator of rounds. With `compare`, the plain run's follow, marked `plain`."""

    def __init__(self, request: Request, lease: Lease, costs: PassCosts) -> None:
        self.request = request
        self._shared = _Shared(threading.Event())
        self._rounds = _serve(request, lease, costs, self._shared)

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> Round:
        return next(self._rounds)

    @property
    def generation(self) -> Generation | None:
        """None until the answer is finished. It gains `ar` when the plain run is finished too."""
        return self._shared.generation

    @property
    def prefilled(self) -> float:
        """The fraction of the prompt that the current run has read."""
        return self._shared.prefilled

    def cancel(self) -> None:
        """End the stream after the pass in progress. Any thread may call this."""
        self._shared.cancelled.set()

    def close(self) -> None:
        """End the stream now and free its cache, as dropping it would."""
        self._rounds.close()


def _serve(
    request: Request, lease: Lease, costs: PassCosts, shared: _Shared
) -> Generator[Round, None, None]:
    with lease() as (runner, drafting):
        for plain in (False, True) if request.compare else (False,):
            planner = Planner(Panel((), None, runner.model.vocab), costs) if plain else drafting
            rounds = []
            for round_, reason in _run(request, runner, planner, costs, shared):
                rounds.append(replace(round_, plain=plain))
                if reason:
                    shared.generation = _record(request, rounds, reason, shared.generation)
                yield rounds[-1]


def _record(
    request: Request, rounds: list[Round], reason: FinishReason, drafted: Generation | None
) -> Generation:
    seed = request.sampler.seed if request.sampler.temperature else None
    run = Generation(request.prompt_ids, tuple(rounds), reason, seed=seed)
    if drafted is not None:
        return replace(drafted, ar=run)
    return replace(run, possible_sources=request.possible_sources, exit_layer=request.exit_layer)


def _run(
    request: Request, runner: Runner, planner: Planner, costs: PassCosts, shared: _Shared
) -> Generator[tuple[Round, FinishReason | None], None, None]:
    """One run's rounds, the last with the reason for ending there."""
    start, text, sampler = time.perf_counter(), list(request.prompt_ids), request.sampler
    shared.prefilled = 0.0
    for layout in chunks(text):
        if shared.cancelled.is_set():
            return
        runner.read(layout)
        runner.model.kernels.synchronize()
        shared.prefilled = (int(layout[-1, POSITION]) + 1) / len(text)

    checkpoint = runner.model.checkpoint
    transcript = Transcript(checkpoint.tokenizer, checkpoint.end_ids, request.stops)
    wanted = len(text) + request.max_new_tokens
    end = min(wanted, request.context)
    outcome = first_round(runner, planner, sampler, text)
    while True:
        kept, pieces = transcript.feed(outcome.ids, outcome.sources)
        text += outcome.ids[:kept]
        reason: FinishReason | None = None
        if transcript.stopped or len(text) == end:
            pieces += transcript.flush()
            reason = "stop" if transcript.stopped else "length" if end == wanted else "context"
        round_ = Round(
            outcome.ids[:kept],
            outcome.sources[:kept],
            tuple(pieces),
            seconds=time.perf_counter() - start,
            drafted=outcome.drafted,
            draft_seconds=outcome.draft_seconds,
            verify_seconds=outcome.verify_seconds,
            usual_seconds=costs.seconds(1 + len(outcome.drafted), len(text)),
        )
        yield round_, reason
        if reason or shared.cancelled.is_set():
            return
        start = time.perf_counter()
        outcome = next_round(runner, planner, sampler, text, room=end - len(text))
