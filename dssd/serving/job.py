"""What a visitor asks for, and how far its answer has come."""

import contextvars
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from dssd.errors import InputError
from dssd.records.generation import Generation
from dssd.records.parts import Round
from dssd.records.status import RunHeader
from dssd.text.messages import Prompt

if TYPE_CHECKING:
    from dssd.decoding.request import Request

# A backend reports the run's header, the fraction of the prompt that has been read, each round, and
# the record after each finished run.
type Update = RunHeader | float | Round | Generation


@dataclass(frozen=True)
class JobRequest:
    """As it came from a visitor. It holds all that its answer depends on."""

    model: str
    prompt: Prompt | list[int] | None = None  # None only loads the model
    options: Mapping[str, Any] = field(default_factory=dict)
    visitor: str | None = None
    fit: bool = False  # leave out the drafters that the model lacks, and take the nearest exit
    replaces: bool = False  # the visitor's earlier job, where it would otherwise wait for it
    eager: bool = False  # its reader is woken for every round
    admitted: bool = False  # it is a further part of a request that the queue has taken


@dataclass(eq=False)
class Job:
    """The worker writes it, and any thread may read it."""

    asked: JobRequest
    wake: Callable[[], object] = lambda: None  # called when a reader should not wait for its tick
    # ZeroGPU finds a visitor's quota in the context of their request.
    context: contextvars.Context = field(default_factory=contextvars.copy_context)
    request: "Request | None" = None  # checked and encoded, as soon as its model is ready
    header: RunHeader | None = None
    prefilled: float = 0.0
    rounds: list[Round] = field(default_factory=list)
    generation: Generation | None = None
    error: str | None = None
    cause: type[Exception] | None = None  # of the error, unless the job was cancelled
    option: str | None = None  # that the error is about
    cancelled: bool = False
    done: bool = False

    @property
    def over(self) -> bool:
        return self.done or self.cancelled

    def cancel(self, cause: str | None = None) -> None:
        if not self.over:
            self.error, self.cancelled = cause, True
            self.wake()

    def fail(self, error: InputError) -> None:
        self.error, self.cause, self.option = str(error), type(error), error.option

    def note(self, update: Update) -> None:
        if isinstance(update, Round):
            self.rounds.append(update)
            if self.asked.eager or len(self.rounds) == 1:
                self.wake()
        elif isinstance(update, float):
            self.prefilled = update
        elif isinstance(update, Generation):
            self.generation, self.prefilled = update, 0.0
            self.wake()
        else:
            self.header = update
