"""Where a server's engines are: in this process, or behind ZeroGPU."""

from collections.abc import Generator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Protocol

from dssd.progress import Progress
from dssd.records.parts import Setup
from dssd.serving.job import Update

if TYPE_CHECKING:  # these import torch, which the page need not wait for
    from dssd.decoding.model_files import ModelFiles
    from dssd.decoding.request import Request, RequestBuilder
    from dssd.drafters.custom import DrafterClass


@dataclass(frozen=True)
class Offer:
    """What the operator has named. A visitor can choose among it, and never add to it."""

    packs: Mapping[str, str] = field(default_factory=dict)  # folders, by model
    drafters: "Mapping[str, DrafterClass]" = field(default_factory=dict)
    # For a server of one model.
    draft_model: str | Literal[False] | None = None
    max_context: int | None = None

    def find(self, model: str, memory: float, progress: Progress) -> "ModelFiles":
        from dssd.decoding.model_files import ModelFiles

        pack = self.packs.get(model)
        return ModelFiles.find(
            model,
            self.draft_model,
            pack,
            self.drafters,
            memory=memory,
            public=True,
            progress=progress,
        )


class ReadyModel(Protocol):
    setup: Setup
    requests: "RequestBuilder"


class Backend(Protocol):
    """Only the worker's thread may call `load` and `answer`."""

    def ready(self, model: str) -> ReadyModel | None: ...

    def load(self, model: str, progress: Progress) -> ReadyModel: ...

    def check(self, model: str, request: "Request") -> None:
        """Refuse now what `answer` would refuse later."""

    def answer(
        self, model: str, request: "Request", visitor: str | None, progress: Progress
    ) -> Generator[Update, None, None]: ...
