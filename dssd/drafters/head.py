"""Drafts by leaving the model early: its first layers run on a token, then the head guesses."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from dssd.drafters.protocol import Draft
from dssd.kernels.layout import PREVIOUS, branches
from dssd.kernels.protocol import Activations, Floats, Linear, Ops, Table
from dssd.model.head import estimate_final
from dssd.model.runner import CHUNK_ROWS, MAX_TREE, Runner, chunks
from dssd.model.transformer import Model, forward, read_layer, read_output
from dssd.pack import Pack
from dssd.sampling import Sampler
from dssd.tree import Node

CANDIDATES = 4
CONTEXT_TOKENS = 512  # the newest rare tokens of the text, scored beside the frequent ones


class HeadWeights:
    """What drafting reads. All is int8, the early layers too, which halves a call's cost."""

    def __init__(self, model: Model, pack: Pack) -> None:
        matrix, output = model.kernels.matrix, read_output(model.checkpoint)
        self.pack = pack
        self.head = pack.head.map(matrix)
        self.early_layers = [
            read_layer(model.checkpoint, index).map(Linear.quantized).map(matrix)
            for index in range(pack.shape.exit_layer)
        ]
        self.frequent = matrix(replace(output, weight=output.weight[pack.frequent]).quantized())
        blank = torch.zeros(CONTEXT_TOKENS, model.hidden, dtype=output.weight.dtype)
        self.blank_output = replace(output, weight=blank)


class ShortList:
    """The tokens that the head scores. The whole vocabulary would cost more than all else."""

    def __init__(self, model: Model, weights: HeadWeights) -> None:
        self._model = model
        self._frequent = weights.pack.frequent.tolist()
        self._tokens = np.array(self._frequent + [0] * CONTEXT_TOKENS)
        self.matrices = weights.frequent, model.kernels.matrix(weights.blank_output)
        self.clear()

    def clear(self) -> None:
        self._listed, self._added = set(self._frequent), 0

    def add(self, ids: Sequence[int]) -> None:
        rare = [token for token in dict.fromkeys(ids) if token not in self._listed]
        for token in rare[-CONTEXT_TOKENS:]:
            row = self._added % CONTEXT_TOKENS
            if self._added >= CONTEXT_TOKENS:
                self._listed.remove(int(self._tokens[row - CONTEXT_TOKENS]))
            self._model.kernels.copy_rows(self.matrices[1], row, self._model.output, [token])
            self._tokens[row - CONTEXT_TOKENS] = token
            self._listed.add(token)
            self._added += 1

    @property
    def tokens(self) -> np.ndarray:
        """The ids of the matrices' rows, as far as they are in use."""
        return self._tokens[: len(self._listed)]


class HeadDrafter:
    """Its drafts borrow the runner's slots past the text, which verification then overwrites."""

    sources: tuple[str, ...] = ("head", "star")
    costly = True

    def __init__(self, weights: HeadWeights, runner: Runner) -> None:
        model, shape = runner.model, weights.pack.shape
        kernels = model.kernels
        self._calibration = weights.pack.calibration
        self._short_list = ShortList(model, weights)
        cache = kernels.cache(shape.attention, 1, runner.slots)
        estimates = kernels.table(runner.slots, model.hidden)

        def exit_early(ops: Ops) -> list[Activations]:
            layers, taps = weights.early_layers, [shape.exit_layer]
            ops.store(runner.exits, *forward(ops, model.embedding, layers, runner.cache, taps))
            return []

        def run_head(finals: Table, ops: Ops) -> list[Activations]:
            inputs = ops.embed(model.embedding), ops.load(runner.exits), ops.load(finals, PREVIOUS)
            ops.store(estimates, estimate_final(ops, weights.head, cache, *inputs))
            return []

        def score(ops: Ops) -> list[Activations]:
            estimate = ops.load(estimates)
            return [ops.linear(estimate, matrix) for matrix in self._short_list.matrices]

        self._exit_early = kernels.compile(exit_early, MAX_TREE)
        # After a verified token the head reads the true final state; after a draft, its own guess.
        self._follow = kernels.compile(partial(run_head, runner.finals), CHUNK_ROWS)
        self._run_ahead = kernels.compile(partial(run_head, estimates), MAX_TREE)
        self._score = kernels.compile(score, MAX_TREE)
        self.start([], Sampler())

    def start(self, prompt_ids: Sequence[int], sampler: Sampler) -> None:
        self._ids, self._sampler = list(prompt_ids), sampler
        self._paths: dict[Node | None, tuple[int, ...]] = {}  # the slots of this round's nodes
        self._short_list.clear()
        self._short_list.add(prompt_ids)
        for layout in chunks(prompt_ids):
            self._follow(layout)
        self._followed = len(prompt_ids)  # tokens that the head has read with their true states

    def commit(self, ids: Sequence[int]) -> None:
        self._ids += ids
        self._paths = {None: ()}
        self._short_list.add(ids)

    def propose(self, nodes: Sequence[Node]) -> list[list[Draft]]:
        prefix = len(self._ids) - 1
        for node in nodes:
            self._paths[node] = (*self._paths[node.parent], prefix + len(self._paths) - 1)
        layout = branches([n.token for n in nodes], [self._paths[n] for n in nodes], prefix)
        self._exit_early(layout)
        if nodes[0].parent is None:
            for unread in chunks(self._ids, self._followed):
                self._follow(unread)
            self._followed, sharpness = prefix, self._calibration.sharpness
        else:
            self._run_ahead(layout)
            sharpness = self._calibration.sharpness_ahead
        logits = np.concatenate(self._score(layout), axis=1) * np.float32(sharpness)
        return [self._best(row, node) for row, node in zip(logits, nodes, strict=True)]

    def _best(self, logits: Floats, node: Node) -> list[Draft]:
        tokens = self._short_list.tokens
        scores: np.ndarray = logits[: len(tokens)]
        if self._sampler.temperature:  # lean the way that the model's own noise will push it
            noise = self._sampler.noise(len(self._ids) + len(node.path), tokens)
            scores = scores + self._sampler.temperature * noise
        weights = np.exp(scores - scores.max())
        unit = self._calibration.coverage / float(weights.sum())
        drafts = []
        for rank in range(min(CANDIDATES, len(tokens))):
            best = weights.argmax()
            source = "star" if rank else "head"
            drafts.append(Draft(int(tokens[best]), unit * float(weights[best]), source))
            weights[best] = -1
        return drafts
