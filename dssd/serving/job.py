"""What a visitor asks for, and how far its answer has come."""

import contextvars
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from dssd.generation import Generation
from dssd.records import Round
from dssd.text.messages import Prompt

if TYPE_CHECKING:
    from dssd.stream import Request

# A host reports the request as it was understood, the fraction of the prompt that has been read,
# each round, and the record after each finished run.
type Update = Request | float | Round | Generation


@dataclass(frozen=True)
class Order:
    """It holds all that its answer depends on, and can be pickled."""

    model: str
    prompt: Prompt | None = None  # None only loads the model
    options: Mapping[str, Any] = field(default_factory=dict)
    visitor: str | None = None
    fit: bool = False  # leave out the drafters that the model lacks, and take the nearest exit
    replaces: bool = False  # the visitor's earlier job, where it would otherwise wait for it


@dataclass(eq=False)
class Job:
    """The worker writes it, and any thread may read it."""

    order: Order
    wake: Callable[[], object] = lambda: None  # called when a reader should not wait for its tick
    # ZeroGPU finds a visitor's quota in the context of their request.
    context: contextvars.Context = field(default_factory=contextvars.copy_context)
    request: "Request | None" = None
    prefilled: float = 0.0
    rounds: list[Round] = field(default_factory=list)
    generation: Generation | None = None
    error: str | None = None
    cancelled: bool = False
    done: bool = False

    @property
    def over(self) -> bool:
        return self.done or self.cancelled

    def cancel(self, cause: str | None = None) -> None:
        if not self.over:
            self.error, self.cancelled = cause, True
            self.wake()

    def note(self, update: Update) -> None:
        if isinstance(update, Round):
            self.rounds.append(update)
            if len(self.rounds) == 1:
                self.wake()
        elif isinstance(update, float):
            self.prefilled = update
        elif isinstance(update, Generation):
            self.generation, self.prefilled = update, 0.0
            self.wake()
        else:
            self.request = update
