"""Drafts what a JSON schema forces, such as keys and punctuation. That takes no model at all."""

from collections.abc import Sequence

from dssd.drafters.protocol import SOURCES, Draft
from dssd.drafters.tree import Node
from dssd.sampling import Sampler, only_token

UNMERGED = 0.5  # the probability that forced text ends its token, where a longer one is allowed


class GrammarDrafter:
    sources: tuple[str, ...] = SOURCES["grammar"]
    costly = False

    def start(self, prompt_ids: Sequence[int], sampler: Sampler) -> None:
        assert sampler.constraint
        self._constraint, self._answer = sampler.constraint, list[int]()

    def commit(self, ids: Sequence[int]) -> None:
        self._answer += ids

    def propose(self, nodes: Sequence[Node]) -> list[list[Draft]]:
        return [self._after([*self._answer, *node.path]) for node in nodes]

    def _after(self, answer: list[int]) -> list[Draft]:
        allowed = self._constraint.allowed(answer)
        if (only := only_token(allowed)) is not None:
            return [Draft(only, 1.0, "grammar")]
        usual = self._constraint.forced_text(answer)[:1]
        return [Draft(token, UNMERGED, "grammar") for token in usual if token < len(allowed)]
