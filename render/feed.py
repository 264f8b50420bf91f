"""Turns a job's progress into edits of the page.

A feed is a string of JSON lines that only ever grows at its end, which Gradio then sends as a
small diff. Its first line numbers it. Each later line is an action of static/feed.js.
"""

import json
import time
from itertools import count, groupby
from typing import TYPE_CHECKING

from dssd.serving.job import Job
from dssd.serving.worker import Worker
from render.markup import fill, legend_html, tokens_html
from render.views import record, view

if TYPE_CHECKING:
    from dssd.stream import Request

_numbers = count(time.time_ns() // 1_000_000)  # still rising for a tab that outlives a restart


class Feed:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._slots: dict[str, str] = {}
        self._lines = f"{next(_numbers)}\n"

    def _write(self, *action: object) -> None:
        self._lines += json.dumps(action) + "\n"

    def _set(self, slot: str, html: str) -> None:
        if self._slots.get(slot) != html:
            self._slots[slot] = html
            self._write("set", slot, html)

    def _status(self, text: str, fraction: float | None = None, offer: bool = False) -> None:
        self._set("status", fill("page", "status", text, fraction, offer))

    def _waiting(self, job: Job, offer: bool = False) -> None:
        if ahead := self._worker.ahead_of(job):
            self._status(f"Waiting for {ahead} earlier request{'s' * (ahead > 1)}", offer=offer)
        else:
            self._status(*self._worker.host.loading or ("Starting",))


class ModelFeed(Feed):
    """The line under the choice of model."""

    def lines(self, job: Job) -> str:
        if setup := self._worker.host.setup(job.order.model):
            self._set("status", fill("page", "ready", setup))
        elif job.error:
            self._set("status", fill("page", "error", job.error))
        else:
            self._waiting(job)
        return self._lines


class RunFeed(Feed):
    """A run as it is written, and then all that the viewer shows of it."""

    def __init__(self, worker: Worker, follows: bool) -> None:
        """`follows` says that it continues the conversation on show."""
        super().__init__(worker)
        self._shown, self._answered = 0, False  # rounds, and whether the browser has their record
        self._write("begin", follows)
        self._set("answer", tokens_html((), cursor=True))

    def lines(self, job: Job) -> str:
        if job.request:
            self._follow(job, job.request)
        elif not job.over:
            self._waiting(job, offer=True)
        return self._lines

    def refusal(self, cause: str) -> str:
        self._write("refuse", fill("page", "error", cause, "ZeroGPU" in cause))
        return self._lines

    def last_lines(self, job: Job) -> str:
        if job.error and not job.request:
            return self.refusal(job.error)
        generation = job.generation  # read first, so that all of its rounds are shown
        self.lines(job)
        self._write("end", "answer")
        self._write("finish", generation and view(generation))
        if job.error:
            self._set("status", fill("page", "error", job.error, "ZeroGPU" in job.error))
        elif not generation:
            self._status("Stopped.")
        elif job.request and job.request.compare and not generation.ar:
            self._status("Stopped before the comparison.")
        return self._lines

    def _follow(self, job: Job, request: "Request") -> None:
        if "asked" not in self._slots:
            self._write("start")
            self._set("asked", fill("text", "conversation", request.inputs))
            self._set("legend", legend_html(request.possible_sources, request.exit_layer))
        for plain, group in groupby(job.rounds[self._shown :], lambda round_: round_.plain):
            if plain and "race" not in self._slots:
                self._write("end", "answer")
                self._set("race", fill("replay", "waiting"))
            rounds = list(group)
            self._shown += len(rounds)
            self._write(
                "add",
                "race" if plain else "answer",
                fill("text", "rounds", rounds),
            )
        answered = bool(generation := job.generation)
        if job.over or (answered and not request.compare):
            return
        if generation and not self._answered:  # so that it outlives a comparison that is cut short
            self._answered = True
            self._write("answered", record(generation))
        if job.prefilled < 1:
            self._status(f"Reading the prompt{' again' * answered}", job.prefilled)
        else:
            self._status("Timing plain decoding" if answered else "Writing")
