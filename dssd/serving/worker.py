"""Answers one job at a time, on one thread, so that each timed run has the machine to itself."""

import logging
import re
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from itertools import takewhile
from pathlib import Path
from queue import SimpleQueue
from typing import Any
from weakref import WeakValueDictionary

from dssd.errors import InputError, QueueFullError, check_number
from dssd.records.status import JobStatus
from dssd.serving.backend import Backend, ReadyModel
from dssd.serving.job import Job, JobRequest
from dssd.text.messages import MAX_CHARACTERS, as_messages, check_prompt_size, is_ids
from dssd.text.prompt import TEMPLATE_DATA

MAX_WAITING, MAX_NEW_TOKENS = 128, 2048


def short_name(model: str) -> str:
    return Path(model).name or model


def _is_harmless(argument: tuple[str, Any]) -> bool:
    """Anything more could replace the template, or put control tokens into it."""
    name, value = argument
    if isinstance(value, str):
        return name != "chat_template" and bool(re.fullmatch(r"[\w .,:/-]{0,100}", value))
    return name in TEMPLATE_DATA or isinstance(value, int | float | None)


class Worker:
    def __init__(
        self,
        backend: Backend,
        models: Sequence[str],
        max_seconds: float,
        max_tokens: int | None = MAX_NEW_TOKENS,
    ) -> None:
        self._max_tokens = max_tokens
        self._backend, self.models, self._max_seconds = backend, models, max_seconds
        self._loading: tuple[str, float] | None = None
        self._queue: SimpleQueue[Job] = SimpleQueue()
        self._unfinished: list[Job] = []
        self._latest = WeakValueDictionary[str, Job]()  # by visitor
        self._admitting = threading.Lock()
        threading.Thread(target=self._work, name="dssd-worker", daemon=True).start()

    def claim(self, job: Job) -> Job:
        """Let it replace its visitor's job. Call this in the order that requests came in."""
        if job.asked.replaces and (visitor := job.asked.visitor):
            self.stop(visitor, "A newer request from the same tab replaced this one.")
            self._latest[visitor] = job
        return job

    def submit(self, job: Job) -> Job:
        """A job that cannot be served is refused at once, not when its turn comes."""
        try:
            self._check(job.asked)
            if ready := self._backend.ready(job.asked.model):
                self._build(job, ready)
            if ready and job.asked.prompt is None:
                job.done = True
            else:
                self._admit(job)
        except InputError as error:
            job.fail(error)
            job.done = True
        return job

    def full_name(self, model: str | None) -> str:
        """Of the model with this short name, as the page shows it. None is the first."""
        matches = [name for name in self.models if short_name(name) == model]
        return (
            matches[0]
            if len(matches) == 1 and model not in self.models
            else model or self.models[0]
        )

    def load(self, model: str) -> None:
        self.submit(Job(JobRequest(model)))

    def stop(self, visitor: str | None, cause: str | None = None) -> None:
        if visitor and (job := self._latest.get(visitor)):
            job.cancel(cause)

    def status(self, job: Job) -> JobStatus:
        over, generation = job.over, job.generation  # first, so that the rest is no older
        ready = self._backend.ready(job.asked.model)
        return JobStatus(
            over,
            job.cancelled,
            job.error,
            job.cause,
            job.option,
            0 if over else self.ahead_of(job),
            self._loading,
            ready.setup if ready else None,
            job.header,
            job.prefilled,
            generation,
            job.rounds.copy(),
        )

    def ahead_of(self, job: Job) -> int:
        """How many prompts will be answered before this one."""
        earlier = takewhile(lambda other: other is not job, self._unfinished.copy())
        return sum(other.asked.prompt is not None and not other.cancelled for other in earlier)

    def _check(self, asked: JobRequest) -> None:
        if asked.model not in self.models:
            raise InputError(f"This server offers only: {', '.join(self.models)}.")
        if asked.prompt is None:
            return
        if not isinstance(asked.options, Mapping):
            raise InputError("options must be a mapping of names to values.")
        if self._max_tokens:
            length = asked.options.get("max_new_tokens", 1)
            check_number("max_new_tokens", length, int, least=1, most=self._max_tokens)
        arguments = asked.options.get("chat_template_kwargs") or {}
        if not (isinstance(arguments, Mapping) and all(map(_is_harmless, arguments.items()))):
            raise InputError(
                "On a server, chat_template_kwargs may hold only true and false, numbers, plain "
                "words, tools and documents."
            )
        if not is_ids(asked.prompt):
            check_prompt_size(as_messages(asked.prompt), arguments, MAX_CHARACTERS)

    def _build(self, job: Job, model: ReadyModel) -> None:
        asked, requests = job.asked, model.requests
        if asked.prompt is not None and job.request is None:
            options = requests.nearest(asked.options) if asked.fit else asked.options
            job.request = requests.build(asked.prompt, options)
            self._backend.check(asked.model, job.request)

    def _admit(self, job: Job) -> None:
        with self._admitting:
            if self.ahead_of(job) > MAX_WAITING and not job.asked.admitted:
                raise QueueFullError(f"{MAX_WAITING} requests are waiting. Try again soon.")
            self._unfinished.append(job)
            self._queue.put(job)

    def _work(self) -> None:
        while True:
            self._serve(self._queue.get())

    def _serve(self, job: Job) -> None:
        try:
            if not job.cancelled:
                job.context.run(self._run, job)
        except InputError as error:
            job.fail(error)
        except Exception as error:
            logging.getLogger("dssd").exception("A request failed")
            job.error = f"The engine failed with {type(error).__name__}. Its log has the cause."
            job.cause = type(error)
        finally:
            self._loading, job.done = None, True
            self._unfinished.remove(job)
            job.wake()

    def _run(self, job: Job) -> None:
        def report(stage: str, fraction: float) -> None:
            self._loading = stage, fraction

        asked, deadline = job.asked, 0.0
        self._build(job, self._backend.load(asked.model, report))
        if job.request is None or job.cancelled:
            return
        with closing(
            self._backend.answer(asked.model, job.request, asked.visitor, report)
        ) as updates:
            for update in updates:
                job.note(update)
                # From the first update on, so that loading is not counted.
                deadline = deadline or time.monotonic() + self._max_seconds
                if time.monotonic() > deadline:
                    job.cancel(f"Stopped at this server's limit of {self._max_seconds:g} seconds.")
                if job.cancelled:
                    return
