"""Turns a job's progress into edits of the page.

A feed is a string of JSON lines that only ever grows at its end, which Gradio then sends as a
small diff. Its first line numbers it. Each later line sets or extends one slot of a template.
"""

import json
import time
from itertools import count, groupby
from typing import TYPE_CHECKING

from dssd.generation import Generation
from dssd.worker import Job, Worker
from render.markup import fill, legend_html, player_html, stats_html, tokens_html

if TYPE_CHECKING:
    from dssd.stream import Stream

_numbers = count(time.time_ns() // 1_000_000)  # still rising for a tab that outlives a restart


class Feed:
    def __init__(self, worker: Worker, job: Job) -> None:
        self._worker, self._job = worker, job
        self._slots: dict[str, str] = {}
        self._lines = f"{next(_numbers)}\n"

    def _write(self, action: str, slot: str, html: str) -> None:
        self._lines += json.dumps([action, slot, html]) + "\n"

    def _set(self, slot: str, html: str) -> None:
        if self._slots.get(slot) != html:
            self._slots[slot] = html
            self._write("set", slot, html)

    def _status(self, text: str, fraction: float | None = None) -> None:
        self._set("status", fill("page", "status", text, fraction))

    def _waiting(self) -> None:
        if ahead := self._worker.ahead_of(self._job):
            self._status(f"Waiting for {ahead} earlier request{'s' if ahead > 1 else ''}")
        else:
            self._status(*self._worker.loading or ("Starting",))


class ModelFeed(Feed):
    """The line under the choice of model."""

    def lines(self) -> str:
        if engine := self._worker.engines.get(self._job.model):
            self._set("status", fill("page", "ready", engine))
        elif self._job.error:
            self._set("status", fill("page", "error", self._job.error))
        else:
            self._waiting()
        return self._lines


class RunFeed(Feed):
    """The answer, its figures and its replay."""

    def __init__(self, worker: Worker, job: Job) -> None:
        super().__init__(worker, job)
        self._shown = 0  # rounds
        self._set("answer", tokens_html((), cursor=True))
        for slot in ("legend", "stats", "race"):
            self._set(slot, "")

    def lines(self) -> str:
        job = self._job
        over = job.done or job.cancelled  # read first, so that no round before the end is missed
        if job.stream:
            self._follow(job.stream, over)
        elif over:
            self._status("Stopped.")
        else:
            self._waiting()
        if job.error:
            self._set("status", fill("page", "error", job.error))
        if over:
            self._write("end", "answer", "")
        return self._lines

    def _follow(self, stream: "Stream", over: bool) -> None:
        rounds = self._job.rounds[self._shown :]
        request, generation = stream.request, stream.generation
        self._set("legend", legend_html(request.possible_sources, request.exit_layer))
        if generation and request.compare and not self._slots["race"]:
            self._write("end", "answer", "")
            self._set("race", fill("replay", "waiting"))
        self._shown += len(rounds)
        for plain, group in groupby(rounds, lambda round_: round_.plain):
            pieces = [piece for round_ in group for piece in round_.pieces]
            spans = fill("text", "spans", pieces, request.exit_layer)
            self._write("add", "race" if plain else "answer", spans)

        if over and generation:
            self._set("stats", stats_html(generation))
            self._set("race", player_html(generation) if generation.ar else "")
            unfinished = request.compare and not generation.ar
            self._status("Stopped before the comparison." if unfinished else _ending(generation))
        elif over:
            self._status("Stopped.")
        elif stream.prefilled < 1:
            self._status(f"Reading the prompt{' again' if generation else ''}", stream.prefilled)
        else:
            self._status("Timing plain decoding" if generation else "Writing")


def _ending(generation: Generation) -> str:
    reasons = {
        "stop": "Finished",
        "length": "Reached the length limit",
        "context": "Reached the end of the context",
    }
    tokens = len(generation.ids)
    return f"{reasons[generation.finish_reason]}: {tokens} token{'s' if tokens > 1 else ''}."
