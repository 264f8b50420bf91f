"""Drafts by leaving the model early: its first layers run on a token, then the head drafts.

The head itself is in dssd/model/head.py. Here it gets its inputs, and the tokens to score.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from dssd.drafters.neural import Slots
from dssd.drafters.protocol import SOURCES
from dssd.drafters.tree import Node
from dssd.kernels.layout import PREVIOUS
from dssd.kernels.protocol import Activations, Floats, Linear, Matrix, Ops, Table
from dssd.kernels.reference import normalise
from dssd.model.head import estimate_final
from dssd.model.runner import CHUNK_ROWS, MAX_TREE, Runner, chunks
from dssd.model.transformer import Layer, Model, read_layer, read_output
from dssd.pack.stored import TrainedHead
from dssd.records.generation import shared_length

CONTEXT_TOKENS = 512  # the newest rare tokens of the text, scored beside the frequent ones
CALLS = 2  # to the head in a usual round


def rarity(rows: NDArray[np.int64], frequent: int) -> Floats:
    """From 0 for the short list's first row to 1 for those past its frequent tokens."""
    shares: Floats = (np.log1p(np.minimum(rows, frequent)) / np.log1p(frequent)).astype(np.float32)
    return shares**2


def fastest_exit(trained: TrainedHead, depth: int) -> int:
    """The exit layer that should give the most tokens for the weights that a round reads."""

    def speed(layer: int) -> float:
        tokens = sum(trained.exits[layer].top_1 ** drafts for drafts in range(CALLS + 1))
        return tokens / (1 + CALLS * layer / depth / 2)  # int8 layers cost half

    return max(trained.exits, key=speed)


def _centred(output: Linear, usual_state: torch.Tensor | None) -> Linear:
    """The same logits, with a usual state's share moved into the bias. A LayerNorm model has a few
    steady dimensions a thousand times the size of the rest, which rounding to 8 bits would lose."""
    if not (output.norm and output.norm.bias is not None and usual_state is not None):
        return output
    usual = normalise(usual_state.cpu()[None], output.norm)[0]
    norm = replace(output.norm, bias=output.norm.bias - usual)
    return replace(output, norm=norm, bias=output.weight.float() @ usual)


class HeadWeights:
    """What drafting reads. All is int8, the early layers too, which halves a call's cost."""

    def __init__(self, model: Model, trained: TrainedHead) -> None:
        matrix, output = model.kernels.matrix, read_output(model.checkpoint)
        self.trained, self.model = trained, model
        self.head = trained.weights.map(matrix)
        frequent = replace(output, weight=output.weight[trained.frequent])
        self.frequent = matrix(_centred(frequent, trained.weights.to_final.bias).quantized())
        # Of the output matrix's own type, so that its rows can be copied in as they are.
        self.blank_output = replace(output, weight=output.weight[[0] * CONTEXT_TOKENS])
        self._early: dict[int, Layer[Matrix]] = {}

    def early_layers(self, count: int) -> list[Layer[Matrix]]:
        """Made when first wanted, since most runs exit at layer 0."""
        for index in sorted(set(range(count)) - set(self._early)):
            layer = read_layer(self.model.checkpoint, index)
            self._early[index] = layer.map(Linear.quantized).map(self.model.kernels.matrix)
        return [self._early[index] for index in range(count)]


class ShortList:
    """The tokens that the head scores. The whole vocabulary would cost more than all else."""

    def __init__(self, model: Model, weights: HeadWeights) -> None:
        self._model, frequent = model, weights.trained.frequent.tolist()
        self._frequent = {token: row for row, token in enumerate(frequent)}
        self._tokens = np.array(frequent + [0] * CONTEXT_TOKENS)
        self._rarity = rarity(np.arange(len(self._tokens)), len(frequent))
        self.matrices = weights.frequent, model.kernels.matrix(weights.blank_output)
        self.clear()

    def clear(self) -> None:
        self._rare, self._added = set[int](), 0
        self.familiar = self._rarity.copy()  # each row's rarity if the text has its token, else 0
        self.familiar[: len(self._frequent)] = 0

    def add(self, ids: Sequence[int]) -> None:
        rare = []
        for token in dict.fromkeys(ids):
            if (row := self._frequent.get(token)) is not None:
                self.familiar[row] = self._rarity[row]
            elif token not in self._rare:
                rare.append(token)
        rare, rows = rare[-CONTEXT_TOKENS:], []
        for token in rare:
            rows.append(row := self._added % CONTEXT_TOKENS)
            if self._added >= CONTEXT_TOKENS:
                self._rare.remove(int(self._tokens[row - CONTEXT_TOKENS]))
            self._tokens[row - CONTEXT_TOKENS] = token
            self._rare.add(token)
            self._added += 1
        if rare:
            self._model.kernels.copy_rows(self.matrices[1], rows, self._model.output, rare)

    @property
    def tokens(self) -> NDArray[np.int64]:
        """The ids of the matrices' rows, as far as they are in use."""
        return self._tokens[: len(self._frequent) + len(self._rare)]


class HeadNetwork:
    """Its drafts borrow the runner's slots past the text, which verification then overwrites."""

    sources: tuple[str, ...] = SOURCES["head"]
    fastest_call = math.inf

    def __init__(self, weights: HeadWeights, runner: Runner, exit_layer: int) -> None:
        model, trained = weights.model, weights.trained
        kernels, layers = model.kernels, weights.early_layers(exit_layer)
        self.coverage, self._calibration = trained.coverage, trained.exits[exit_layer]
        self._short_list = ShortList(model, weights)
        cache = kernels.cache(trained.shape.attention, 1, runner.slots)
        estimates = kernels.table(runner.slots, model.hidden)
        exits = {at: table for at, table in runner.exits.items() if at == exit_layer}

        def exit_early(ops: Ops) -> list[Activations]:
            for at, table in exits.items():
                ops.store(table, *model.forward(ops, runner.cache, [at], layers))
            return []

        def run_head(finals: Table, middle: Mapping[int, Table], ops: Ops) -> list[Activations]:
            token, previous = ops.embed(model.embedding), ops.load(finals, PREVIOUS)
            early = {at: ops.load(table) for at, table in exits.items()}
            before = {at: ops.load(table, PREVIOUS) for at, table in middle.items()}
            final = estimate_final(ops, weights.head, cache, token, early, previous, before)
            ops.store(estimates, final)
            return []

        def score(ops: Ops) -> list[Activations]:
            estimate = ops.load(estimates)
            return [ops.linear(estimate, matrix) for matrix in self._short_list.matrices]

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
        logits = np.concatenate(parts, axis=1)
        logits *= sharpness
        logits += fit.familiarity * self._short_list.familiar
        return logits[:, : len(self.tokens)]
