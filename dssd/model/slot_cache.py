"""A cache for transformers' attention that writes each row where its layout says."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import Cache

from dssd.kernels.layout import PREFIX, SEQUENCE, SLOT, Layout

GROWTH = 256  # slots


class SlotCache(Cache):
    """Keys and values are [sequences, heads, slots, width], in whatever shape each layer gives."""

    def __init__(self, sequences: int) -> None:
        super().__init__(layers=[])
        self._sequences, self._stored = sequences, dict[tuple[int, int], Tensor]()

    def begin(self, layout: Layout, places: Tensor, reach: int) -> None:
        """The next pass has these rows at these places of its batch, and sees `reach` slots."""
        rows = torch.from_numpy(layout).to(places)
        self._texts, self._slots, self._places = rows[:, SEQUENCE], rows[:, SLOT], places
        self._reach, self._before = reach, int(layout[:, [PREFIX, SLOT]].min())

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        return self._write((layer_idx, 0), key_states), self._write((layer_idx, 1), value_states)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._before

    def by_slot(self) -> list[Tensor]:
        """Views of the first sequence, with the slots first."""
        return [each[0].transpose(0, 1) for each in self._stored.values()]

    def _write(self, key: tuple[int, int], states: Tensor) -> Tensor:
        batch, heads, _, width = states.shape
        if (stored := self._stored.get(key)) is None:
            stored = states.new_zeros(self._sequences, heads, 0, width)
        if (missing := self._reach - stored.shape[2]) > 0:
            stored = self._stored[key] = F.pad(stored, (0, 0, 0, missing + GROWTH))
        stored[self._texts, :, self._slots] = states[self._texts, :, self._places]
        return stored[:batch, :, : self._reach]
