"""One request from prefill to finish: its runs, their limits, and their record."""

import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from dssd.decode import Outcome, first_round, next_round
from dssd.drafters.costs import CostTracker
from dssd.drafters.panel import Panel
from dssd.drafters.planner import Planner
from dssd.generation import FinishReason, Generation
from dssd.kernels.layout import chain
from dssd.model.runner import Runner
from dssd.records import Candidate, Guess, Inputs, Round, Setup
from dssd.sampling import Sampler
from dssd.text.speller import Speller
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
    inputs: Inputs
    setup: Setup
    continues: bool  # the answer goes on with the prompt's last text
    private: bool  # drafts may quote a private text, so only the accepted ones are recorded


DESCRIPTIONS = ("possible_sources", "exit_layer", "inputs", "setup")  # that a record takes over
# Lends a cache, and a planner with the request's drafters.
Lease = Callable[[], AbstractContextManager[tuple[Runner, Planner]]]


class Stream:
    """An iterator of rounds. With `compare`, the plain run's follow, marked `plain`."""

    def __init__(
        self, request: Request, lease: Lease, costs: CostTracker, speller: Speller
    ) -> None:
        self.request, self._runs = request, _Runs(request, costs, speller)
        # The rounds, with a None after each chunk of a prefill.
        self.steps = self._runs.steps(lease)

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> Round:
        return next(filter(None, self.steps))

    @property
    def generation(self) -> Generation | None:
        """None until the answer is finished. It gains `ar` when the plain run is finished too."""
        return self._runs.generation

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

    def __init__(self, request: Request, costs: CostTracker, speller: Speller) -> None:
        self._request, self._costs, self._spell = request, costs, speller.token
        self.cancelled, self.prefilled = threading.Event(), 0.0
        self.generation: Generation | None = None

    def steps(self, lease: Lease) -> Generator[Round | None, None, None]:
        with lease() as (runner, planner):
            reused = len(runner.cached)
            # Both runs are held to the same costs, which shows whether the machine's speed changed.
            self._usual = self._costs.at(len(self._request.prompt_ids))
            yield from self._run(runner, planner, plain=False)
            if self._request.compare and not self.cancelled.is_set():
                del runner.cached[reused:]
                alone = Planner(Panel((), None, runner.model.vocab), self._costs)
                yield from self._run(runner, alone, plain=True)

    def _prefill(self, runner: Runner, panel: Panel) -> Generator[None, None, float]:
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
            panel.read_to(prompt[:end])
            runner.model.kernels.synchronize()
            self.prefilled = min(1.0, end / len(prompt))
            seconds += time.perf_counter() - start
            yield None
        return seconds

    def _run(self, runner: Runner, planner: Planner, plain: bool) -> Iterator[Round | None]:
        request, reused, self.prefilled = self._request, len(runner.cached), 0.0
        prefill_seconds = yield from self._prefill(runner, planner.panel)

        checkpoint, sampler = runner.model.checkpoint, request.sampler
        before = request.prompt_ids if request.continues else ()
        transcript = Transcript(checkpoint.tokenizer, checkpoint.end_ids, request.stops, before)
        text, sources, rounds = list(request.prompt_ids), list[str](), list[Round]()
        wanted = len(text) + request.max_new_tokens
        end = min(wanted, request.context)
        reason: FinishReason | None = None
        while not (reason or self.cancelled.is_set()):
            start = time.perf_counter()
            if rounds:
                outcome = next_round(runner, planner, sampler, text, room=end - len(text))
            else:
                outcome = first_round(runner, planner, sampler, text)
                start -= prefill_seconds
            kept, parts = transcript.feed(outcome.ids)
            text += outcome.ids[:kept]
            sources += outcome.sources[:kept]
            runner.cached += text[len(runner.cached) : -1]
            if transcript.stopped or len(text) == end:
                parts += transcript.flush()
                reason = "stop" if transcript.stopped else "length" if end == wanted else "context"
            round_ = Round(
                outcome.ids[:kept],
                outcome.sources[:kept],
                tuple((part, sources[place]) for part, place in parts),
                plain=plain,
                tree=self._guesses(outcome),
                texts=tuple(self._spell(token).text for token in outcome.ids[:kept]),
                places=tuple(place for _, place in parts),
                candidates=self._candidates(outcome)[:kept],
                drafter_seconds=planner.panel.spending(),
                draft_seconds=outcome.draft_seconds,
                verify_seconds=outcome.verify_seconds,
                usual_seconds=self._usual.seconds(len(outcome.tree.nodes), len(text)),
                seconds=time.perf_counter() - start,
            )
            round_ = round_.without_rejected() if request.private else round_
            rounds.append(round_)
            if reason:
                self._record(runner, rounds, reason, reused)
            yield round_

    def _guesses(self, outcome: Outcome) -> tuple[Guess, ...]:
        spell, row = self._spell, outcome.tree.row
        return tuple(
            Guess(n.token, spell(n.token).text, n.source, float(n.probability), row(n.parent))
            for n in outcome.tree.nodes[1:]
        )

    def _candidates(self, outcome: Outcome) -> tuple[tuple[Candidate, ...], ...]:
        return tuple(
            tuple(Candidate(token, self._spell(token).text, chance) for token, chance, _ in said)
            for said in outcome.candidates
        )

    def _record(
        self, runner: Runner, rounds: list[Round], reason: FinishReason, reused: int
    ) -> None:
        request = self._request
        seed = request.sampler.seed if request.sampler.temperature else None
        run = Generation(request.prompt_ids, tuple(rounds), reason, seed=seed, reused_tokens=reused)
        if self.generation is None:
            about = {name: vars(request)[name] for name in DESCRIPTIONS}
            self.generation = replace(run, **about)
            return
        both, gap = replace(self.generation, ar=run), None
        if (at := both.first_difference) is not None:
            before = [*request.prompt_ids, *run.ids[:at]]
            logits = runner.verify(chain(before[-1:], len(before) - 1))[0]
            gap = float(logits[run.ids[at]] - logits[both.ids[at]])
        self.generation = replace(both, logit_gap=gap)
