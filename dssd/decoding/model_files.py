"""What an engine is made from, and the memory that it will take. No weights are loaded here."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import torch

from dssd.decoding.options import Options
from dssd.drafters.custom import DrafterClass
from dssd.drafters.draft_model import check_tokenizers
from dssd.drafters.protocol import SOURCES
from dssd.drafters.short_list import CONTEXT_TOKENS
from dssd.errors import InputError
from dssd.kernels.memory import Memory
from dssd.model.checkpoint import Checkpoint
from dssd.model.runner import SPARE_SLOTS
from dssd.pack.finding import find_pack
from dssd.pack.stored import Pack, TrainedHead
from dssd.progress import Progress, silent
from dssd.records.parts import Setup

Location = str | os.PathLike[str]

CACHE_SHARE = 0.5  # of the memory beside the weights, when the caller does not choose a context
WORD_BYTES = 2400  # for each token of a vocabulary, as measured: mostly the tokenizer and logits
RECORD_BYTES = 1500  # for each token of a text: its record, and the copy drafter's index


@dataclass(frozen=True)
class ModelFiles:
    checkpoint: Checkpoint
    pack: Pack | None = None
    draft: Checkpoint | None = None
    custom: Mapping[str, DrafterClass] = field(default_factory=dict)  # the user's own drafters
    expands_to: torch.dtype | None = None  # what its kernels make of quantised weights
    borrowed: bool = False  # the pack was made for another model

    @staticmethod
    def find(
        model: Location,
        draft_model: Location | Literal[False] | None = None,
        pack: Location | Literal[False] | None = None,
        custom: Mapping[str, DrafterClass] = {},
        *,
        memory: float,
        expands_to: torch.dtype | None = None,
        public: bool = False,
        tuned: bool = True,
        progress: Progress = silent,
    ) -> "ModelFiles":
        """Download what is missing, unless the weights alone would need more than `memory`."""
        checkpoint = Checkpoint(model, progress, tuned)
        _ = ModelFiles(checkpoint).sampling  # so that a bad setting costs no download
        draft = Checkpoint(draft_model, progress) if draft_model else None
        if draft:
            check_tokenizers(checkpoint, draft)
        check_memory(checkpoint, checkpoint.weight_bytes, memory)
        found = find_pack(checkpoint, pack, public)
        if draft_model is None and found and found.draft_model:
            check_tokenizers(checkpoint, draft := Checkpoint(found.draft_model, progress))
        if draft:
            check_memory(draft, draft.weight_bytes // 2, memory - checkpoint.weight_bytes)
            _ = draft.weights
        borrowed = bool(
            pack is None and found and found.model["fingerprint"] != checkpoint.fingerprint
        )
        return ModelFiles(checkpoint, found, draft, custom, expands_to, borrowed)

    @property
    def sampling(self) -> Options:
        """The checkpoint's own settings."""
        checkpoint = self.checkpoint
        return Options.of_checkpoint(checkpoint.generation_settings, checkpoint.generation_file)

    @property
    def head(self) -> TrainedHead | None:
        """The pack's, if the model's kernels can run it."""
        return self.pack.head if self.pack and self.checkpoint.family else None

    @property
    def drafters(self) -> dict[str, tuple[str, ...]]:
        """The names of those that there are, with their sources."""
        pack = self.pack
        has = {
            "copy": True,
            "head": self.head,
            "phrase": pack and pack.phrases,
            "draft": self.draft,
        }
        built_in = {name: sources for name, sources in SOURCES.items() if has.get(name)}
        return built_in | {name: each.sources for name, each in self.custom.items()}

    def describe(self, device: Setup) -> Setup:
        draft = self.draft.label if self.draft else None
        names = tuple(self.drafters)
        lender = self.pack.model["name"] if self.pack and self.borrowed else None
        if not self.checkpoint.family:
            device = replace(device, kernels="transformers", notice=None)
        return replace(
            device,
            model=self.checkpoint.label,
            weights=self.checkpoint.weights.type,
            drafters=names,
            draft_model=draft,
            pack_from=lender,
            chat=bool(self.checkpoint.tokenizer.chat_template),
            notice=" ".join(filter(None, (device.notice, *self.checkpoint.notices))) or None,
        )

    def memory(self, context: int, conversations: int = 1) -> int:
        """The bytes that the engine takes once its caches are full."""
        return self._fixed_bytes() + conversations * (context + SPARE_SLOTS) * self._slot_bytes()

    def fit_context(self, asked: int | None, memory: Memory) -> int:
        """Unless it is `asked` for, it follows the total, so not what else is loaded by now."""
        check_memory(self.checkpoint, self.memory(2), memory.free)
        trained = self.checkpoint.context
        room, fits = ((size - self.memory(0)) // self._slot_bytes() for size in memory)
        if asked is None:
            return max(2, min(trained, int(CACHE_SHARE * room), fits))
        if asked > min(trained, fits):
            limit = f"the model's {trained:,}" if asked > trained else f"the {fits:,} that fit"
            raise InputError(f"max_context is {asked:,} tokens, which is more than {limit}.")
        return asked

    def _fixed_bytes(self) -> int:
        config = self.checkpoint.config
        size = self._weight_bytes(self.checkpoint) + WORD_BYTES * config.vocab_size
        if self.checkpoint.family and not (self.expands_to or self.checkpoint.attention.half_cache):
            size += config.vocab_size * config.hidden_size  # a CPU's screen of the output matrix
        if draft := self.draft:
            weights = draft.weights
            size += WORD_BYTES * draft.config.vocab_size
            if draft.attention.half_cache or not draft.family:
                size += self._weight_bytes(draft)
            else:  # all int8, with the embedding once more as it was saved
                size += draft.multiplied + draft.words * weights.bytes // weights.count
        if head := self.head:  # as it was read and as the kernels hold it, and its tokens
            size += 2 * sum(part.weight.nbytes for part in head.weights.parts().values())
            size += len(head.frequent) * head.shape.width
            size += 4 * CONTEXT_TOKENS * config.hidden_size
        if phrases := self.pack and self.pack.phrases:
            size += sum(each.nbytes for each in vars(phrases).values())
        return int(size)

    def _weight_bytes(self, model: Checkpoint) -> int:
        expanded = self.expands_to if model.attention.half_cache else None
        return model.weights.count * expanded.itemsize if expanded else model.weights.bytes

    def _slot_bytes(self) -> int:
        size = RECORD_BYTES
        for model in filter(None, (self.checkpoint, self.draft)):
            halved = model.attention.half_cache and not self.expands_to
            size += model.config.num_hidden_layers * model.attention.bytes_per_slot // (1 + halved)
            size += 4 * (model.config.hidden_size + model.attention.head_dim)  # state, rotation
        if head := self.head:  # the states at its exits, and the head's estimate, state and cache
            size += 4 * self.checkpoint.config.hidden_size * (len(head.weights.layers_read) + 1)
            size += 4 * head.shape.width + head.shape.attention.bytes_per_slot
        return int(size)


def check_memory(checkpoint: Checkpoint, needed: int, free: float) -> None:
    if needed > free:
        raise InputError(
            f"{checkpoint.name} needs {needed / 1e6:,.0f} MB of memory, and "
            f"{free / 1e6:,.0f} MB is free for it."
        )
