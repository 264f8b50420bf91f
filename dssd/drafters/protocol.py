"""What a drafter is. Whatever it proposes, it can change only the speed, never the text."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from dssd.sampling import Sampler
from dssd.tree import Node


class Draft(NamedTuple):
    token: int
    probability: float  # that the model picks it, if it gets this far
    source: str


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
