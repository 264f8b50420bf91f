"""One text's cache, and the passes of the full model that fill it."""

from collections.abc import Callable, Iterator, Sequence

from dssd.generation import shared_length
from dssd.kernels.layout import Layout, chain
from dssd.kernels.protocol import Activations, Floats, Ops
from dssd.model.transformer import Model, forward
from dssd.sampling import Sampler

CHUNK_ROWS = 96  # of a prefill: enough to be bound by arithmetic
MAX_TREE = 64
SPARE_SLOTS = 2 * MAX_TREE  # beyond the context, for drafts


def chunks(ids: Sequence[int], start: int = 0) -> Iterator[Layout]:
    """Layouts for reading ids[start:] into a cache."""
    for at in range(start, len(ids), CHUNK_ROWS):
        yield chain(ids[at : at + CHUNK_ROWS], at)


class Runner:
    """Besides keys and values, it keeps each slot's state at the exit layers and at the end."""

    def __init__(self, model: Model, context: int, exit_layers: Sequence[int] = ()) -> None:
        self.model, self.slots = model, context + SPARE_SLOTS
        self.cached: list[int] = []  # the text that is known to be in place
        kernels = model.kernels
        self.cache = cache = kernels.cache(model.attention, model.depth, self.slots)
        self.exits = {layer: kernels.table(self.slots, model.hidden) for layer in exit_layers}
        self.finals = finals = kernels.table(self.slots, model.hidden)
        tables = (*self.exits.values(), self.finals)

        taps = (*self.exits, model.depth)

        def read(ops: Ops) -> list[Activations]:
            states = forward(ops, model.embedding, model.layers, cache, taps)
            for table, state in zip(tables, states, strict=True):
                ops.store(table, state)
            return []

        def score(ops: Ops) -> list[Activations]:
            return [ops.linear(ops.load(finals), model.output)]

        self._read = kernels.compile(read, CHUNK_ROWS)
        self._verify = kernels.compile(lambda ops: read(ops) + score(ops), MAX_TREE)
        self._pick = kernels.picker(self._verify, model.vocab)
        self._pick_first = kernels.picker(kernels.compile(score, 1), model.vocab)
        self._move = kernels.mover(cache, tables)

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
        return self._pick_first(chain(text[-1:], len(text) - 1), sampler, text)(0)

    def pick(self, tree: Layout, text: Sequence[int], sampler: Sampler) -> Callable[[int], int]:
        """Cache a tree's rows. The result gives the model's pick after each."""
        return self._pick(tree, sampler, text)

    def verify(self, layout: Layout) -> Floats:
        """Cache these rows and return their logits [rows, vocabulary]."""
        return self._verify(layout)[0]

    def keep(self, slots: Sequence[int]) -> None:
        """Close the gaps in an accepted path. The rest of its tree is left to be overwritten."""
        if slots[-1] - slots[0] >= len(slots):
            self._move(slots, slots[0])
