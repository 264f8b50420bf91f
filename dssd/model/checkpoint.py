"""Finds a model on the Hub or in a folder, and checks that it can be run."""

import os
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from dssd.errors import InputError, quoted
from dssd.kernels.protocol import Attention
from dssd.model import tokenizer
from dssd.model.architecture import count_weights, read_attention, read_context, refuse_unsupported
from dssd.model.folder import Folder
from dssd.model.names import TYPED, resolve
from dssd.model.weights import ROUNDINGS, WEIGHT_TYPES, RoundedWeights, SafetensorsWeights, Weights
from dssd.progress import Progress, silent

CONFIG, GENERATION = "config.json", "generation_config.json"


class Checkpoint:
    """A model's settings and tokenizer. Its weights are fetched only when first asked for."""

    config: Any  # transformers' own
    tokenizer: Any
    attention: Attention
    context: int
    generation_settings: dict[str, Any]
    generation_file: str  # where those are from, for messages

    def __init__(self, name: str | os.PathLike[str], progress: Progress = silent) -> None:
        self.name = os.fspath(name)
        self._gguf_weights: Weights | None = None
        source = resolve(self.name, progress)
        self.rounding, self.gguf = source.rounding, source.gguf
        self.notice: str | None = None  # something that the user should know about its weights
        self._quantised = bool(self.rounding)
        if source.gguf:
            self._read_gguf(source.gguf)
        else:
            self._read_folder(Folder(source.name, progress))
        self.attention = replace(self.attention, half_cache=self._quantised)

        # A label is for records that may be shared, which should not give away where a folder is.
        # An address is for finding it again from another working directory.
        typed = TYPED.fullmatch(self.name)
        path, suffix = (
            Path(typed[1] if typed else name).expanduser(),
            f":{typed[2]}" if typed else "",
        )
        self.label = (
            (path.resolve() if path.is_dir() else path).name + suffix
            if path.exists()
            else self.name
        )
        self.address = f"{path.absolute()}{suffix}" if path.exists() else self.name

        named = self.generation_settings.get("eos_token_id", self.config.eos_token_id)
        ends = named if isinstance(named, list) else [named]
        if not all(isinstance(end, int | None) for end in ends):
            raise InputError(f"In {self.generation_file}, eos_token_id is {quoted(named)}.")
        ends = [*ends, *tokenizer.end_ids(self.tokenizer)]
        self.end_ids = frozenset(
            e for e in ends if e is not None and 0 <= e < self.config.vocab_size
        )

    def _read_gguf(self, path: Path) -> None:
        # Here, so that other models need no `gguf`.
        from dssd.model.gguf import file, settings
        from dssd.model.gguf.tokenizer import read_tokenizer
        from dssd.model.gguf.weights import ROPE_FACTORS, GgufWeights

        keys, places = file.read_header(path)
        with file.reading(path):
            config = settings.read_config(path.name, keys, places)
            if "token_embd.weight" not in places:
                raise InputError(f"{path.name} has no tensor token_embd.weight.")
            self.config = AutoConfig.for_model(
                **config, vocab_size=places["token_embd.weight"].shape[0]
            )
            weights = GgufWeights(path.name, keys, places, self.config)
            # Before anything is sized by the header's numbers.
            queries = self.config.num_attention_heads * self.config.head_dim
            weights.tensor(
                "model.layers.0.self_attn.q_proj.weight", queries, self.config.hidden_size
            )
            self.attention, self.context = (
                read_attention(path.name, self.config),
                read_context(self.config),
            )
            if ROPE_FACTORS in weights:
                factors = weights.tensor(ROPE_FACTORS, self.attention.head_dim // 2)
                self.attention = replace(
                    self.attention, frequencies=self.attention.frequencies / factors
                )
            self.generation_settings, self.generation_file = (
                settings.read_generation(keys),
                path.name,
            )
            self.tokenizer = read_tokenizer(path.name, keys)
        self._gguf_weights, self._quantised = weights, weights.quantised
        if expanded := ", ".join(weights.expanded_types):
            self.notice = (
                f"Its {expanded} tensors are expanded to float16, which is larger and slower."
            )

    def _read_folder(self, folder: Folder) -> None:
        self.folder = folder
        if "adapter_config.json" in folder:
            raise InputError(
                f"{self.name} is a LoRA adapter. Merge it into its base model first, "
                "with PEFT's merge_and_unload, and save that to a folder of its own."
            )
        if CONFIG not in folder:
            raise InputError(
                f"{self.name!r} has no {CONFIG}, so it is not a model folder. "
                f"For a GGUF file in it, add the type, as in {folder.name}:Q4_K_M."
            )

        # Like transformers, it finds an older checkpoint's settings in config.json.
        source = GENERATION if GENERATION in folder else CONFIG
        config, generation = folder.json(CONFIG), folder.json(source)
        with folder.reading(CONFIG):
            refuse_unsupported(self.name, config, generation)
            self.config = AutoConfig.from_pretrained(folder.path, trust_remote_code=False)
            self.attention = read_attention(self.name, self.config)
            self.context = read_context(self.config)
        self.generation_settings, self.generation_file = generation, f"{source} of {self.name}"
        self.tokenizer = tokenizer.load_tokenizer(folder)

    @cached_property
    def weights(self) -> Weights:
        stored: Weights = self._gguf_weights or SafetensorsWeights(self.folder, self.config)
        words = self.config.vocab_size * self.config.hidden_size
        return RoundedWeights(stored, self.rounding, words) if self.rounding else stored

    @property
    def weight_bytes(self) -> int:
        """Worked out from the settings, so it is known before the weights are fetched."""
        if self._gguf_weights:
            return self._gguf_weights.bytes
        dtype = self.config.dtype if self.config.dtype in WEIGHT_TYPES.values() else torch.bfloat16
        bits = ROUNDINGS.get(self.rounding or "", 8 * dtype.itemsize)
        return int(
            count_weights(self.config, self.attention, self.config.tie_word_embeddings) * bits / 8
        )

    @property
    def fingerprint(self) -> str:
        return self.weights.fingerprint
