"""Drafts by leaving the model early: its first layers run on a token, then the head drafts.

The head itself is in dssd/model/head.py. Here it gets its inputs.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from dssd.drafters.neural import Slots
from dssd.drafters.protocol import SOURCES
from dssd.drafters.short_list import ShortList, ShortListWeights
from dssd.drafters.tree import Node
from dssd.kernels.layout import PREVIOUS
from dssd.kernels.protocol import Activations, Floats, Linear, Matrix, Ops, Table
from dssd.model.head import estimate_final
from dssd.model.runner import CHUNK_ROWS, MAX_TREE, Runner, chunks
from dssd.model.transformer import Layer, Model, read_layer
from dssd.pack.stored import TrainedHead
from dssd.records.generation import shared_length

CALLS = 2  # to the head in a usual round


def fastest_exit(trained: TrainedHead, depth: int) -> int:
    """The exit layer that should give the most tokens for the weights that a round reads."""

    def speed(layer: int) -> float:
        tokens = sum(trained.exits[layer].top_1 ** drafts for drafts in range(CALLS + 1))
        return tokens / (1 + CALLS * layer / depth / 2)  # int8 layers cost half

    return max(trained.exits, key=speed)


class HeadWeights:
    """What drafting reads. All is int8, the early layers too, which halves a call's cost."""

    def __init__(self, model: Model, trained: TrainedHead) -> None:
        self.trained, self.model = trained, model
        self.head = trained.weights.map(model.kernels.matrix)
        self.short_list = ShortListWeights(model, trained)
        self._early: dict[int, Layer[Matrix]] = {}

    def early_layers(self, count: int) -> list[Layer[Matrix]]:
        """Made when first wanted, since most runs exit at layer 0."""
        for index in sorted(set(range(count)) - set(self._early)):
            layer = read_layer(self.model.checkpoint, index)
            self._early[index] = layer.map(Linear.quantized).map(self.model.kernels.matrix)
        return [self._early[index] for index in range(count)]


class HeadNetwork:
    """Its drafts borrow the runner's slots past the text, which verification then overwrites."""

    sources: tuple[str, ...] = SOURCES["head"]
    fastest_call = math.inf

    def __init__(self, weights: HeadWeights, runner: Runner, exit_layer: int) -> None:
        model, trained = weights.model, weights.trained
        kernels, layers = model.kernels, weights.early_layers(exit_layer)
        self.coverage, self._calibration = trained.coverage, trained.exits[exit_layer]
        self._short_list = ShortList(model, weights.short_list)
        cache = kernels.cache(trained.shape.attention, 1, runner.slots)
        estimates = kernels.table(runner.slots, model.hidden)
        states = kernels.table(runner.slots, trained.shape.width)
        exits = {at: table for at, table in runner.exits.items() if at == exit_layer}

        def exit_early(ops: Ops) -> list[Activations]:
            for at, table in exits.items():
                ops.store(table, *model.forward(ops, runner.cache, [at], layers))
            return []

        def run_head(finals: Table, middle: Mapping[int, Table], ops: Ops) -> list[Activations]:
            token, previous = ops.embed(model.embedding), ops.load(finals, PREVIOUS)
            early = {at: ops.load(table) for at, table in exits.items()}
            before = {at: ops.load(table, PREVIOUS) for at, table in middle.items()}
            final, state = estimate_final(ops, weights.head, cache, token, early, previous, before)
            ops.store(estimates, final)
            ops.store(states, state)
            return []

        def score(ops: Ops) -> list[Activations]:
            return self._short_list.score(ops, ops.load(states), ops.load(estimates))

        self._exit_early = kernels.compile(exit_early, 1) if exits else None
        # After a verified token the head reads the true states; after a draft, its estimate.
        middle = {at: runner.exits[at] for at in trained.weights.from_middle}
        self._follow = kernels.compile(partial(run_head, runner.finals, middle), CHUNK_ROWS)
        self._score = kernels.compile(score, 1)
        self._run_ahead = kernels.compile(
            lambda ops: exit_early(ops) + run_head(estimates, {}, ops) + score(ops), MAX_TREE
        )
        self._ids: list[int] = []
        self._followed = 0  # tokens that the head has read with their true states
        self.start([])

    @property
    def tokens(self) -> NDArray[np.int64]:
        return self._short_list.tokens

    def rewind(self, ids: Sequence[int]) -> None:
        self._followed = min(self._followed, shared_length(self._ids, ids))

    def read_to(self, ids: Sequence[int]) -> None:
        if len(ids) > self._followed:
            self._ids = list(ids)
            for layout in chunks(ids, self._followed):
                self._follow(layout)
            self._followed = len(ids)

    def start(self, prompt_ids: Sequence[int]) -> None:
        self._ids, self._slots = list(prompt_ids), Slots(0)
        self._short_list.clear()
        self._short_list.add(prompt_ids)

    def commit(self, ids: Sequence[int]) -> None:
        self._ids += ids
        self._slots = Slots(len(self._ids) - 1)
        self._short_list.add(ids)

    def logits(self, nodes: Sequence[Node]) -> Floats:
        layout, fit = self._slots.place(nodes), self._calibration
        if nodes[0].path:
            parts, sharpness = self._run_ahead(layout), fit.sharpness_ahead
        else:
            if self._exit_early:
                self._exit_early(layout)
            for unread in chunks(self._ids, self._followed):
                self._follow(unread)
            # An exit state from the int8 layers is read again, once the model has given its own.
            self._followed = len(self._ids) - bool(self._exit_early)
            parts, sharpness = self._score(layout), fit.sharpness
        logits = self._short_list.logits(*parts)
        logits *= sharpness
        logits += fit.familiarity * self._short_list.familiar
        return logits[:, : len(self.tokens)]
