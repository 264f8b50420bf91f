"""Turns a job's progress into edits of the page.

A feed is a string of JSON lines that only ever grows at its end, which Gradio then sends as a
small diff. Its first line numbers it. Each later line is an action of static/feed.js.
"""

import json
import time
from itertools import count, groupby

from dssd.records.status import JobStatus, RunHeader
from render.markup import fill, legend_html, tokens_html
from render.sources import DRAFTERS
from render.views import record, view

_numbers = count(time.time_ns() // 1_000_000)  # still rising for a tab that outlives a restart


class Feed:
    def __init__(self) -> None:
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

    def _waiting(self, job: JobStatus, offer: bool = False) -> None:
        if ahead := job.ahead:
            self._status(f"Waiting for {ahead} earlier request{'s' * (ahead > 1)}", offer=offer)
        else:
            self._status(*job.loading or ("Starting",))


class ModelFeed(Feed):
    """The line under the choice of model."""

    def lines(self, job: JobStatus) -> str:
        if job.setup:
            self._set("status", fill("page", "ready", job.setup))
        elif job.error:
            self._set("status", fill("page", "error", job.error))
        else:
            self._waiting(job)
        return self._lines


class RunFeed(Feed):
    """A run as it is written, and then all that the viewer shows of it."""

    def __init__(self, follows: bool) -> None:
        """`follows` says that it continues the conversation on show."""
        super().__init__()
        self._shown, self._answered = 0, False  # rounds, and whether the browser has their record
        self._write("begin", follows)
        self._set("answer", tokens_html((), cursor=True))

    def lines(self, job: JobStatus) -> str:
        if job.header:
            self._follow(job, job.header)
        elif not job.over:
            self._waiting(job, offer=True)
        return self._lines

    def racing(self, drafter: str) -> str:
        self._status(f"Timing one method alone: {DRAFTERS[drafter].lower()}")
        return self._lines

    def refusal(self, cause: str, offer: bool = False) -> str:
        self._write("refuse", fill("page", "error", cause, offer))
        return self._lines

    def last_lines(self, job: JobStatus) -> str:
        if job.error and not job.header:
            return self.refusal(job.error, job.unavailable)
        generation = job.generation
        self.lines(job)
        self._write("end", "answer")
        self._write("finish", generation and view(generation))
        if job.error:
            self._set("status", fill("page", "error", job.error, job.unavailable))
        elif not generation:
            self._status("Stopped.")
        elif job.header and job.header.compare and not generation.ar:
            self._status("Stopped before the comparison.")
        return self._lines

    def _follow(self, job: JobStatus, header: RunHeader) -> None:
        if "asked" not in self._slots:
            self._write("start")
            self._set("asked", fill("text", "conversation", header.inputs))
            self._set("legend", legend_html(header.possible_sources, header.exit_layer))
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
        if job.over or (answered and not header.compare):
            return
        if generation and not self._answered:  # so that it outlives a comparison that is cut short
            self._answered = True
            self._write("answered", record(generation))
        if job.prefilled < 1:
            self._status(f"Reading the prompt{' again' * answered}", job.prefilled)
        else:
            self._status("Timing plain decoding" if answered else "Writing")
