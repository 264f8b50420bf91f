"""One text's cache, and the passes of the full model that fill it."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from dssd.kernels.layout import Layout, chain
from dssd.kernels.protocol import Cache, Floats, Picker, Program
from dssd.model.loading import AnyModel
from dssd.records.generation import shared_length
from dssd.sampling import Sampler

CHUNK_ROWS = 96  # of a prefill: enough to be bound by arithmetic
MAX_TREE = 64
SPARE_SLOTS = 2 * MAX_TREE  # beyond the context, for drafts


def chunks(ids: Sequence[int], start: int = 0) -> Iterator[Layout]:
    """Layouts for reading ids[start:] into a cache."""
    for at in range(start, len(ids), CHUNK_ROWS):
        yield chain(ids[at : at + CHUNK_ROWS], at)


class Observation(NamedTuple):
    """More of a pass than its picks, with a row for each of its rows."""

    top_ids: NDArray[np.int64]
    top_logits: Floats
    states: dict[int, Floats]  # by layer


class Runner:
    """Besides keys and values, it keeps each slot's state at the exit layers and at the end."""

    def __init__(self, model: AnyModel, context: int, exit_layers: Sequence[int] = ()) -> None:
        self.model, self.slots = model, context + SPARE_SLOTS
        self.cached: list[int] = []  # the text that is known to be in place
        kernels = model.kernels
        self.cache: Cache = model.cache(self.slots)
        self.exits = {layer: kernels.table(self.slots, model.hidden) for layer in exit_layers}
        self._tables = tables = dict(self.exits)
        self._pick_first = None
        if output := model.output:
            self.finals = tables[model.depth] = finals = kernels.table(self.slots, model.hidden)
            score = kernels.compile(lambda ops: [ops.linear(ops.load(finals), output)], 1)
            self._pick_first = kernels.picker(score, model.vocab)

        run = partial(model.run, cache=self.cache, tables=tables)
        self._read = kernels.compile(partial(run, score=False), CHUNK_ROWS)
        self._verify = kernels.compile(run, MAX_TREE)
        self._pick = kernels.picker(self._verify, model.vocab)
        self._move = kernels.mover(self.cache, list(tables.values()))

        self.observation: Observation | None = None  # of the last pick, while it is observing
        self._observing: tuple[int, tuple[int, ...]] | None = None
        self._observers: dict[tuple[int, ...], tuple[Picker, Program]] = {}  # by layers

    def observe(self, top_logits: int = 0, layers: tuple[int, ...] = ()) -> None:
        """From now on, each pick leaves an `observation`. With no arguments, that ends."""
        self._observing = (top_logits, layers) if top_logits or layers else None
        self.observation, model, kernels = None, self.model, self.model.kernels
        if layers and layers not in self._observers:
            new = (layer for layer in layers if layer not in self._tables)
            tables = self._tables | {at: kernels.table(self.slots, model.hidden) for at in new}
            verify = kernels.compile(partial(model.run, cache=self.cache, tables=tables), MAX_TREE)
            fetch = kernels.compile(lambda ops: [ops.load(tables[at]) for at in layers], MAX_TREE)
            self._observers = {layers: (kernels.picker(verify, model.vocab), fetch)}

    def rewind(self, ids: Sequence[int]) -> None:
        """Keep only as much of the cached text as these ids start with."""
        del self.cached[shared_length(self.cached, ids) :]

    def read_to(self, ids: Sequence[int]) -> None:
        """Extend the cached text to these ids."""
        for layout in chunks(ids, len(self.cached)):
            self.read(layout)
        self.cached += ids[len(self.cached) :]

    def read(self, layout: Layout) -> None:
        """Cache these rows, without the cost of their logits."""
        self._read(layout)

    def pick_after(self, text: Sequence[int], sampler: Sampler) -> int:
        """The token after a text that has been read."""
        last = chain(text[-1:], len(text) - 1)
        if self._observing or not self._pick_first:  # the prefill has not kept all that it takes
            return self.pick(last, text, sampler)(0)
        return self._pick_first(last, sampler, text)(0)

    def pick(self, tree: Layout, text: Sequence[int], sampler: Sampler) -> Callable[[int], int]:
        """Cache a tree's rows. The result gives the model's pick after each."""
        if self._observing is None:
            return self._pick(tree, sampler, text)
        (count, layers), best = self._observing, list[Tensor]()
        picker, fetch = self._observers[layers] if layers else (self._pick, lambda _: [])
        picks = picker(tree, sampler, text, lambda logits: best.extend(logits.topk(count)))
        states = {layer: rows.copy() for layer, rows in zip(layers, fetch(tree), strict=True)}
        self.observation = Observation(best[1].cpu().numpy(), best[0].cpu().numpy(), states)
        return picks

    def verify(self, layout: Layout) -> Floats:
        """Cache these rows and return their logits [rows, vocabulary]."""
        return self._verify(layout)[0]

    def keep(self, slots: Sequence[int]) -> None:
        """Close the gaps in an accepted path. The rest of its tree is left to be overwritten."""
        if slots[-1] - slots[0] >= len(slots):
            self._move(slots, slots[0])
