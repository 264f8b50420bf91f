"""One request from prefill to finish: its runs, round by round, and their limits."""

import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager

from dssd.decoding.answer import Answer
from dssd.decoding.recorder import Recorder
from dssd.decoding.request import Request
from dssd.decoding.round import first_round, next_round
from dssd.model.runner import Runner
from dssd.planning.costs import CostTracker
from dssd.planning.ensemble import Ensemble
from dssd.planning.planner import Planner
from dssd.records.generation import Generation
from dssd.records.parts import Round

# Lends a cache, and a planner with the request's drafters.
Lease = Callable[[], AbstractContextManager[tuple[Runner, Planner]]]


class Stream:
    """An iterator of rounds. With `compare`, the plain run's follow, marked `plain`."""

    def __init__(
        self,
        request: Request,
        begin: Callable[[], Answer],
        lease: Lease,
        costs: CostTracker,
        recorder: Recorder,
    ) -> None:
        self.request, self.header, self._recorder = request, recorder.header, recorder
        self._runs = _Runs(request, begin, costs, recorder)
        # The rounds, with a None after each chunk of a prefill.
        self.steps = self._runs.steps(lease)

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> Round:
        return next(filter(None, self.steps))

    @property
    def generation(self) -> Generation | None:
        """None until the answer is finished. It gains `ar` when the plain run is finished too."""
        return self._recorder.generation

    @property
    def prefilled(self) -> float:
        """The fraction of the prompt that the current run has read."""
        return self._runs.prefilled

    def cancel(self) -> None:
        """End the stream after the pass in progress. Any thread may call this."""
        self._runs.cancelled.set()

    def close(self) -> None:
        """End the stream now and free its cache, as dropping it would."""
        self.steps.close()


class _Runs:
    """The work behind a stream. Were it the stream's own, its generator would make a cycle, and a
    dropped stream would keep its cache until the next garbage collection."""

    def __init__(
        self, request: Request, begin: Callable[[], Answer], costs: CostTracker, recorder: Recorder
    ) -> None:
        self._request, self._begin, self._costs, self._recorder = request, begin, costs, recorder
        self.cancelled, self.prefilled = threading.Event(), 0.0

    def steps(self, lease: Lease) -> Generator[Round | None, None, None]:
        with lease() as (runner, planner):
            reused = len(runner.cached)
            # Both runs are held to the same costs, which shows whether the machine's speed changed.
            self._usual = self._costs.at(len(self._request.prompt_ids))
            yield from self._run(runner, planner)
            if self._request.compare and not self.cancelled.is_set():
                del runner.cached[reused:]
                yield from self._run(runner, Planner(Ensemble(()), self._costs))

    def _prefill(self, runner: Runner, ensemble: Ensemble) -> Generator[None, None, float]:
        """Returns the seconds that it took."""
        prompt, end, seconds = self._request.prompt_ids, 0, 0.0
        while end < len(prompt) and not self.cancelled.is_set():
            start, end = time.perf_counter(), end + self._usual.chunk_rows(end)
            cached = len(runner.cached)
            runner.read_to(prompt[:end])
            runner.model.kernels.synchronize()
            self._costs.note_prefill(
                len(runner.cached) - cached, cached, time.perf_counter() - start
            )
            ensemble.read_to(prompt[:end])
            runner.model.kernels.synchronize()
            self.prefilled = min(1.0, end / len(prompt))
            seconds += time.perf_counter() - start
            yield None
        return seconds

    def _run(self, runner: Runner, planner: Planner) -> Iterator[Round | None]:
        request, reused, self.prefilled = self._request, len(runner.cached), 0.0
        runner.observe(*planner.ensemble.observes())
        prefill_seconds = yield from self._prefill(runner, planner.ensemble)

        answer = self._begin()
        sampler, text = answer.sampler, answer.text
        while not (answer.reason or self.cancelled.is_set()):
            start = time.perf_counter()
            if len(text) > len(request.prompt_ids):
                outcome = next_round(runner, planner, sampler, text, room=answer.end - len(text))
            else:
                outcome = first_round(runner, planner, sampler, text)
                start -= prefill_seconds
            kept, parts, more = answer.add(outcome.ids)
            runner.cached += text[len(runner.cached) : -1]
            more["usual_seconds"] = self._usual.seconds(len(outcome.tree.nodes), len(text))
            more["drafter_seconds"] = planner.ensemble.spending()
            round_ = self._recorder.add(outcome, kept, parts, start, **more)
            if answer.reason:
                self._recorder.finish(runner, answer.reason, reused)
            yield round_
