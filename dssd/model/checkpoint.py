"""Finds a model on the Hub or in a folder, and checks that it can be run."""

import os
from functools import cached_property
from typing import Any

import torch
from transformers import AutoConfig

from dssd.errors import InputError, quoted
from dssd.model import tokenizer
from dssd.model.architecture import count_weights, read_attention, read_context, refuse_unsupported
from dssd.model.folder import Folder
from dssd.model.weights import WEIGHT_TYPES, Weights
from dssd.progress import Progress, silent

CONFIG, GENERATION = "config.json", "generation_config.json"


class Checkpoint:
    """A model's settings and tokenizer. Its weights are fetched only when first asked for."""

    def __init__(self, name: str | os.PathLike[str], progress: Progress = silent) -> None:
        self.folder = folder = Folder(name, progress)
        self.name = folder.name
        # For records that may be shared, which should not give away where a folder is.
        self.label = folder.path.resolve().name if folder.local else self.name
        # For finding it again from another working directory.
        self.address = str(folder.path.resolve()) if folder.local else self.name
        if "adapter_config.json" in folder:
            raise InputError(
                f"{self.name} is a LoRA adapter. Merge it into its base model first, "
                "with PEFT's merge_and_unload, and save that to a folder of its own."
            )
        if CONFIG not in folder:
            raise InputError(f"{self.name!r} has no {CONFIG}, so it is not a model folder.")

        # Like transformers, it finds an older checkpoint's settings in config.json.
        source = GENERATION if GENERATION in folder else CONFIG
        config, generation = folder.json(CONFIG), folder.json(source)
        with folder.reading(CONFIG):
            refuse_unsupported(self.name, config, generation)
            self.config: Any = AutoConfig.from_pretrained(folder.path, trust_remote_code=False)
            self.attention = read_attention(self.name, self.config)
            self.context = read_context(self.config)
        self.generation_settings, self.generation_file = generation, f"{source} of {self.name}"
        self.tokenizer: Any = tokenizer.load_tokenizer(folder)

        named = generation.get("eos_token_id", self.config.eos_token_id)
        ends = named if isinstance(named, list) else [named]
        if not all(isinstance(end, int | None) for end in ends):
            raise InputError(f"In {self.generation_file}, eos_token_id is {quoted(named)}.")
        known = range(self.config.vocab_size)
        self.end_ids = frozenset(
            end
            for end in (*ends, *tokenizer.end_ids(self.tokenizer))
            if end is not None and end in known
        )

    @cached_property
    def weights(self) -> Weights:
        return Weights(self.folder, self.config)

    @property
    def weight_bytes(self) -> int:
        """Worked out from the settings, so it is known before the weights are fetched."""
        dtype = self.config.dtype if self.config.dtype in WEIGHT_TYPES.values() else torch.bfloat16
        tied = self.config.tie_word_embeddings
        return count_weights(self.config, self.attention, tied) * int(dtype.itemsize)

    @property
    def fingerprint(self) -> str:
        return self.weights.fingerprint
