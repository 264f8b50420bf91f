"""Serves many visitors from one thread, so that each timed run has the machine to itself."""

import logging
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from dssd.errors import InputError
from dssd.generation import Round

if TYPE_CHECKING:
    from dssd.engine import Engine
    from dssd.stream import Stream

MAX_WAITING = 64


@dataclass(eq=False)
class Job:
    """A request, and how far it has come. The worker writes it, and any thread may read it."""

    model: str
    prompt: str | None = None  # None only loads the model
    options: Mapping[str, Any] = field(default_factory=dict)
    stream: "Stream | None" = None
    rounds: list[Round] = field(default_factory=list)
    error: str | None = None
    cancelled: bool = False
    done: bool = False

    def cancel(self) -> None:
        self.cancelled = True
        if self.stream:
            self.stream.cancel()


def _within_reach(engine: "Engine", options: Mapping[str, Any]) -> dict[str, Any]:
    """The page has one set of controls for all models. A run's legend shows what it really used."""
    fitted = dict(options)
    if usable := [name for name in options.get("drafters", ()) if name in engine.drafters]:
        fitted["drafters"] = usable
    if isinstance(wanted := options.get("exit_layer"), int):
        layers = sorted(engine.exit_layers, key=lambda layer: abs(layer - wanted))
        fitted["exit_layer"] = layers[0] if layers else "auto"
    return fitted


class Worker:
    def __init__(self) -> None:
        self.engines: dict[str, Engine] = {}
        self.loading: tuple[str, float] | None = None  # the stage and its fraction
        self._queue: SimpleQueue[Job] = SimpleQueue()
        self._unfinished: list[Job] = []
        threading.Thread(target=self._work, name="dssd-worker", daemon=True).start()

    def submit(self, job: Job) -> Job:
        if job.prompt is None and job.model in self.engines:
            job.done = True
        elif self.ahead_of(job) >= MAX_WAITING:
            job.error, job.done = f"{MAX_WAITING} requests are waiting. Try again soon.", True
        else:
            self._unfinished.append(job)
            self._queue.put(job)
        return job

    def ahead_of(self, job: Job) -> int:
        """How many prompts will be answered before this one."""
        earlier = takewhile(lambda other: other is not job, self._unfinished.copy())
        return sum(other.prompt is not None and not other.cancelled for other in earlier)

    def _work(self) -> None:
        while True:
            job = self._queue.get()
            try:
                if not job.cancelled:
                    self._run(job)
            except InputError as error:
                job.error = str(error)
            except Exception as error:
                logging.getLogger("dssd").exception("A request failed")
                job.error = f"The engine failed with {type(error).__name__}. Its log has the cause."
            finally:
                self.loading, job.done = None, True
                self._unfinished.remove(job)

    def _run(self, job: Job) -> None:
        if job.model not in self.engines:
            self._report("Starting the engine", 0)
            from dssd.engine import Engine  # here, so that the page is up before the engine is

            self.engines[job.model] = Engine.load(job.model, progress=self._report)
            self.loading = None
        if job.prompt is None:
            return
        engine = self.engines[job.model]
        job.stream = engine.stream(job.prompt, **_within_reach(engine, job.options))
        if job.cancelled:
            job.stream.cancel()
        for round_ in job.stream:
            job.rounds.append(round_)

    def _report(self, stage: str, fraction: float) -> None:
        self.loading = stage, fraction
