"""What can be said of a run before it has a record."""

from collections.abc import Sequence
from dataclasses import dataclass

from dssd.errors import GpuUnavailableError
from dssd.records.generation import Generation
from dssd.records.parts import Inputs, Round, Setup


@dataclass(frozen=True)
class RunHeader:
    """What is known before the first token."""

    inputs: Inputs
    setup: Setup
    possible_sources: tuple[str, ...]
    exit_layer: int | None
    compare: bool


@dataclass(frozen=True)
class JobStatus:
    """How far a server has come with one request, at one moment."""

    over: bool
    cancelled: bool
    error: str | None
    cause: type[Exception] | None  # of the error, unless the job was cancelled
    option: str | None  # that the error is about
    ahead: int  # requests that will be answered before this one
    loading: tuple[str, float] | None  # what the server is busy with, and the fraction done
    setup: Setup | None  # of its model, once that is ready
    header: RunHeader | None  # once its turn has come
    prefilled: float  # the fraction of the prompt that the current run has read
    generation: Generation | None
    rounds: Sequence[Round]

    @property
    def unavailable(self) -> bool:
        """The error is the server's lack of a GPU, and not the request's fault."""
        return self.cause is GpuUnavailableError
