"""Where the rows of one pass sit, and which keys each may see.

A prefill, a tree and a batch of separate texts are all layouts. A layout is one int32 array with
a line per row, so that a device receives it in one copy:

    TOKEN      the row's token id
    SEQUENCE   which of the cache's texts it belongs to
    POSITION   its position in that text
    SLOT       where its key and value are written
    PREVIOUS   the slot of the token before it (its own, at position 0)
    PREFIX     it sees slots 0 .. PREFIX - 1, which hold positions 0 .. PREFIX - 1 ...
    PATH ...   ... and then these POSITION + 1 - PREFIX slots: its ancestors, and last itself

Rows of one sequence are adjacent. After 5 cached tokens, a root "red" with the drafts "fox" and
"cat", and "ran" under "fox", is this layout. Siblings share a position, but never a slot:

    TOKEN  POSITION  SLOT  PREVIOUS  PREFIX  PATH
    red       5       5       4        5     5
    fox       6       6       5        5     5 6
    cat       6       7       5        5     5 7
    ran       7       8       6        5     5 6 8
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

Layout = NDArray[np.int32]

TOKEN, SEQUENCE, POSITION, SLOT, PREVIOUS, PREFIX, PATH = range(7)
MAX_PATH = 32
COLUMNS = PATH + MAX_PATH


class Limits:
    """Compiled kernels check no bounds, so each layout is held to these before it runs."""

    def __init__(self, max_rows: int) -> None:
        self._max_rows, self._ends = max_rows, np.full(COLUMNS, np.iinfo(np.int32).max, np.uint32)

    def cap(self, columns: int | list[int], size: int) -> None:
        self._ends[columns] = np.minimum(self._ends[columns], size)

    def cap_to_cache(self, sequences: int, slots: int) -> None:
        self.cap(SEQUENCE, sequences)
        self.cap([POSITION, SLOT, PREVIOUS, *range(PATH, COLUMNS)], slots)
        self.cap(PREFIX, slots + 1)

    def check(self, layout: Layout) -> None:
        if len(layout) > self._max_rows or (layout.view(np.uint32) >= self._ends).any():
            raise IndexError("the layout reaches outside this program's buffers")


def path_of(row: Sequence[int]) -> Sequence[int]:
    return row[PATH : PATH + row[POSITION] + 1 - row[PREFIX]]


def in_place(tokens: ArrayLike, positions: ArrayLike, sequences: ArrayLike = 0) -> Layout:
    """Rows that are stored at their own positions and see everything before them."""
    at = np.asarray(positions)
    layout = np.zeros((len(at), COLUMNS), np.int32)
    layout[:, TOKEN] = tokens
    layout[:, SEQUENCE] = sequences
    layout[:, POSITION] = layout[:, SLOT] = at
    layout[:, PREVIOUS] = np.maximum(at - 1, 0)
    layout[:, PREFIX] = at + 1
    return layout


def chain(tokens: Sequence[int], start: int) -> Layout:
    """Consecutive tokens of one text, the first at position `start`."""
    return in_place(tokens, np.arange(start, start + len(tokens)))


def branches(tokens: Sequence[int], paths: Sequence[Sequence[int]], prefix: int) -> Layout:
    """Tree nodes after `prefix` cached tokens. A path lists slots, from the root to the node."""
    layout = np.zeros((len(tokens), COLUMNS), np.int32)
    for row, token, path in zip(layout, tokens, paths, strict=True):
        previous = path[-2] if len(path) > 1 else max(prefix - 1, 0)
        position = prefix + len(path) - 1
        row[: PATH + len(path)] = (token, 0, position, path[-1], previous, prefix, *path)
    return layout
