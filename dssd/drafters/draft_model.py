"""Drafts with a smaller model that has the same tokenizer."""

import math
from collections.abc import Sequence

import numpy as np

from dssd.drafters.neural import Slots
from dssd.drafters.protocol import SOURCES
from dssd.drafters.tree import Node
from dssd.errors import InputError
from dssd.kernels.layout import TOKEN, chain
from dssd.kernels.protocol import Floats
from dssd.model.checkpoint import Checkpoint
from dssd.model.loading import AnyModel
from dssd.model.runner import Runner
from dssd.model.tokenizer import same_words

SHARPNESS = 1.3  # its likeliest token is the larger model's greedy pick more often than it says
CATCH_UP = 4  # this many unread tokens share the root's pass


def check_tokenizers(checkpoint: Checkpoint, draft: Checkpoint) -> None:
    if not same_words(draft.tokenizer, checkpoint.tokenizer):
        raise InputError(f"{draft.name} cannot draft for {checkpoint.name}: its tokenizer differs.")


class DraftNetwork:
    sources: tuple[str, ...] = SOURCES["draft"]
    coverage, fastest_call = 0.95, math.inf

    def __init__(self, model: AnyModel, context: int, vocabulary: int) -> None:
        """`context` and `vocabulary` are the larger model's. Either may exceed this one's."""
        self._context = min(context, model.checkpoint.context)
        self._runner, self._vocabulary = Runner(model, self._context), model.vocab
        self.tokens = np.arange(min(vocabulary, model.vocab))
        self.start([])

    def rewind(self, ids: Sequence[int]) -> None:
        self._runner.rewind(ids)

    def read_to(self, ids: Sequence[int]) -> None:
        if len(self._runner.cached) < len(ids) < self._context:
            self._runner.read_to([self._known(token) for token in ids])

    def start(self, prompt_ids: Sequence[int]) -> None:
        self._ids: list[int] = []
        self._slots = Slots(0)
        self.commit(prompt_ids)

    def commit(self, ids: Sequence[int]) -> None:
        self._ids += [self._known(token) for token in ids]
        if slots := self._slots.along(ids[:-1]):
            self._runner.keep(slots)
            self._runner.cached += self._ids[len(self._runner.cached) : slots[0] + len(slots)]
        self._slots = Slots(len(self._ids) - 1)

    def logits(self, nodes: Sequence[Node]) -> Floats | None:
        if len(self._ids) > self._context:
            return None
        layout = self._slots.place(nodes)
        layout[:, TOKEN] = [self._known(node.token) for node in nodes]
        if not nodes[0].path:
            cached = self._runner.cached
            if len(self._ids) - len(cached) > CATCH_UP:
                self._runner.read_to(self._ids[:-1])
            layout = chain(self._ids[len(cached) :], len(cached))
        logits = self._runner.verify(layout)[-len(nodes) :, : len(self.tokens)]
        return logits * np.float32(SHARPNESS)

    def _known(self, token: int) -> int:
        return token if token < self._vocabulary else 0
