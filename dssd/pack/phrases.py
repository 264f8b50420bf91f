"""Text that models wrote, with an index that finds what followed any few tokens."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

LONGEST = 6  # the most tokens that a match can have

Phrase = tuple[NDArray[Any], NDArray[np.uint8]]  # one text's ids, and the role of each


@dataclass(frozen=True)
class Phrases:
    ids: NDArray[Any]  # all texts, end to end
    roles: NDArray[np.uint8]  # 0 where a token was given to the model, not written by it
    lengths: NDArray[np.int32]
    # A suffix array, read backwards: the places of written tokens, sorted by the token before,
    # then by the one before that. So a longer match lies within the range of a shorter one.
    order: NDArray[np.int32]

    @staticmethod
    def of(texts: Iterable[Phrase]) -> "Phrases":
        unique = {ids.astype(np.int32).tobytes(): (ids, roles) for ids, roles in texts}.values()
        ids, roles = map(np.concatenate, zip(*unique, strict=True))
        ids = ids.astype(np.uint16 if ids.max() < 2**16 else np.int32)
        places = np.flatnonzero(roles[LONGEST:]) + LONGEST
        order = places[np.lexsort([ids[places - back] for back in range(LONGEST, 0, -1)])]
        lengths = np.array([len(text) for text, _ in unique], np.int32)
        return Phrases(ids, roles.astype(np.uint8), lengths, order.astype(np.int32))

    def texts(self) -> Iterator[Phrase]:
        ends = self.lengths.cumsum()[:-1]
        return zip(np.split(self.ids, ends), np.split(self.roles, ends), strict=True)
