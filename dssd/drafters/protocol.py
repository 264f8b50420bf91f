"""What a drafter is. Whatever it proposes, it can change only the speed, never the text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from dssd.drafters.tree import Node
from dssd.sampling import Sampler

# The built-in drafters, and the sources that their drafts are credited to.
SOURCES = {
    "copy": ("copy",),
    "head": ("head", "star"),
    "phrase": ("phrase",),
    "draft": ("draft",),
    "grammar": ("grammar",),
}


class Draft(NamedTuple):
    token: int
    probability: float  # that the model picks it, if it gets this far
    source: str


@dataclass(frozen=True)
class Observes:
    """What a drafter asks to see of each pass. A drafter that has one as its `observes` also has a
    method `observe(verified)`, which is called before each `commit`."""

    top_logits: int = 0  # so many of the best, for each node
    layers: tuple[int, ...] = ()  # the states after so many layers. -1 is after the last.


@dataclass(frozen=True)
class Verified:
    """One pass, with a row for each node. After the prefill, that is the prompt's last token."""

    nodes: Sequence[Node]  # the root first
    accepted: Sequence[int]  # the rows of the root and of the drafts that were kept
    top_ids: NDArray[np.int64]  # [nodes, top_logits]: what may follow each node, best first
    top_logits: NDArray[np.float32]  # the same, before any penalty or temperature
    states: Mapping[int, NDArray[np.float32]]  # by layer: [nodes, hidden]


@runtime_checkable
class Drafter(Protocol):
    sources: tuple[str, ...]  # those that its drafts can have
    # A costly drafter is asked about many nodes at once, only when that is likely to pay, and
    # about a node only after its parent. Any other is asked about every node.
    costly: bool

    def start(self, prompt_ids: Sequence[int], sampler: Sampler) -> None:
        """Forget any earlier text. The model has just read this prompt."""

    def propose(self, nodes: Sequence[Node]) -> Sequence[Sequence[Draft]]:
        """For each node, what may follow the committed text and then `node.path`."""

    def commit(self, ids: Sequence[int]) -> None:
        """These tokens were added to the text. The last is the next root."""
