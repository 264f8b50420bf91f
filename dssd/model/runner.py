"""One text's cache, and the passes of the full model that fill it."""

from collections.abc import Iterator, Sequence

from dssd.kernels.layout import MAX_PATH, Layout, chain
from dssd.kernels.protocol import Activations, Floats, Ops
from dssd.model.transformer import Model, forward

CHUNK_ROWS = 96  # of a prefill: enough to be bound by arithmetic, and few enough to stop soon
MAX_TREE = MAX_PATH
SPARE_SLOTS = 2 * MAX_TREE  # beyond the context, for drafts


def chunks(ids: Sequence[int], start: int = 0) -> Iterator[Layout]:
    """Layouts for reading ids[start:] into a cache."""
    for at in range(start, len(ids), CHUNK_ROWS):
        yield chain(ids[at : at + CHUNK_ROWS], at)


class Runner:
    """Besides keys and values, it keeps each slot's state at the exit layers and at the end."""

    def __init__(self, model: Model, context: int, exit_layers: Sequence[int] = ()) -> None:
        self.model, self.slots = model, context + SPARE_SLOTS
        kernels = model.kernels
        self.cache = kernels.cache(model.attention, model.depth, self.slots)
        self.exits = {layer: kernels.table(self.slots, model.hidden) for layer in exit_layers}
        self.finals = kernels.table(self.slots, model.hidden)
        self._tables = (*self.exits.values(), self.finals)

        def read(ops: Ops) -> list[Activations]:
            taps = (*self.exits, model.depth)
            states = forward(ops, model.embedding, model.layers, self.cache, taps)
            for table, state in zip(self._tables, states, strict=True):
                ops.store(table, state)
            return []

        def score(ops: Ops) -> list[Activations]:
            return [ops.linear(ops.load(self.finals), model.output)]

        self._read = kernels.compile(read, CHUNK_ROWS)
        self._score = kernels.compile(score, 1)
        self._verify = kernels.compile(lambda ops: read(ops) + score(ops), MAX_TREE)

    def read(self, layout: Layout) -> None:
        """Cache these rows, without the cost of their logits."""
        self._read(layout)

    def logits_after(self, slot: int) -> Floats:
        """[vocabulary], for a token that has been read."""
        row: Floats = self._score(chain([0], slot))[0][0]
        return row

    def verify(self, layout: Layout) -> Floats:
        """Cache these rows and return their logits [rows, vocabulary]."""
        return self._verify(layout)[0]

    def keep(self, slots: Sequence[int]) -> None:
        """Close the gaps in an accepted path. The rest of its tree is left to be overwritten."""
        if slots[-1] - slots[0] >= len(slots):
            self.model.kernels.move(self.cache, self._tables, slots, slots[0])
