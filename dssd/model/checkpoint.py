"""Finds a model on the Hub or in a folder, and checks that it can be run."""

import copy
import os
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig

from dssd.errors import InputError, quoted
from dssd.kernels.protocol import Attention, Rope
from dssd.model import adapter, refusals, tokenizer
from dssd.model.architecture import count_weights, read_attention, read_context, read_family
from dssd.model.family import Family
from dssd.model.folder import Folder
from dssd.model.names import TYPED, resolve
from dssd.model.weights import ROUNDINGS, WEIGHT_TYPES, RoundedWeights, SafetensorsWeights, Weights
from dssd.progress import Progress, silent

CONFIG, GENERATION = "config.json", "generation_config.json"
MOST_LAYERS = 1000
UNTUNED = (
    "It runs through transformers' own forward pass, which is slower than the tuned kernels. "
    "Drafting agrees with plain decoding only within rounding, so a near tie can change the text."
)


class Checkpoint:
    """A model's settings and tokenizer. Its weights are fetched only when first asked for."""

    config: Any  # transformers' own, of the decoder
    family: Family | None  # None if it runs through transformers
    tokenizer: Any
    attention: Attention
    context: int
    generation_settings: dict[str, Any]
    generation_file: str  # where those are from, for messages

    def __init__(
        self, name: str | os.PathLike[str], progress: Progress = silent, tuned: bool = True
    ) -> None:
        """Unless it may be `tuned`, it runs through transformers whatever its family."""
        self.name, self._tuned = os.fspath(name), tuned
        self._gguf_weights: Weights | None = None
        self.adapter: adapter.Adapter | None = None
        source = resolve(self.name, progress)
        self.rounding, self.gguf = source.rounding, source.gguf
        self.notices: list[str] = []  # what the user should know about it
        self._quantised = bool(self.rounding)
        if source.gguf:
            self._read_gguf(source.gguf)
        else:
            self._read_folder(Folder(source.name, progress), progress)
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

        named = self.generation_settings.get(
            "eos_token_id", getattr(self.config, "eos_token_id", None)
        )
        ends = named if isinstance(named, list) else [named]
        if not all(isinstance(end, int | None) for end in ends):
            raise InputError(f"In {self.generation_file}, eos_token_id is {quoted(named)}.")
        ends = [*ends, *tokenizer.end_ids(self.tokenizer)]
        self.end_ids = frozenset(
            e for e in ends if e is not None and 0 <= e < self.config.vocab_size
        )

    def _describe(self, whole: Any) -> None:
        refusals.check_config(self.name, whole)
        self._whole, self.config = whole, whole.get_text_config(decoder=True)
        self.family = read_family(whole) if self._tuned else None
        if not self.family and (self.gguf or self.rounding):
            raise InputError(
                f"{self.name} would run through transformers, where DSSD has no quantised weights."
            )
        self.attention = read_attention(self.name, self.config, self.family)
        self.context, capped = read_context(self.config)
        self.notices += filter(None, (capped, None if self.family else UNTUNED))

    def _read_gguf(self, path: Path) -> None:
        # Here, so that other models need no `gguf`.
        from dssd.model.gguf import file, settings
        from dssd.model.gguf.tokenizer import read_tokenizer
        from dssd.model.gguf.weights import ROPE_FACTORS, GgufWeights

        keys, places = file.read_header(path)
        with file.reading(path):
            self._describe(AutoConfig.for_model(**settings.read_config(path.name, keys, places)))
            assert self.family
            weights = GgufWeights(path.name, keys, places, self.config, self.family)
            if ROPE_FACTORS in weights:
                frequencies = self.attention.rope.frequencies
                rope = Rope(frequencies / weights.tensor(ROPE_FACTORS, len(frequencies)))
                self.attention = replace(self.attention, rope=rope)
            self.generation_settings = settings.read_generation(keys)
            self.generation_file, self.tokenizer = path.name, read_tokenizer(path.name, keys)
        self._gguf_weights, self._quantised = weights, weights.quantised
        if expanded := ", ".join(weights.expanded_types):
            self.notices.append(
                f"Its {expanded} tensors are expanded to float16, which is larger and slower."
            )

    def _read_folder(self, named: Folder, progress: Progress) -> None:
        self.folder = folder = named
        if adapter.CONFIG in named:
            self.adapter = adapter.Adapter(named)
            if CONFIG not in named:
                self.folder = folder = self.adapter.base_folder(progress)
        if CONFIG not in folder:
            raise InputError(
                f"{folder.name!r} has no {CONFIG}, so it is not a model folder. "
                f"For a GGUF file in it, add the type, as in {folder.name}:Q4_K_M."
            )

        # Like transformers, it finds an older checkpoint's settings in config.json.
        source = GENERATION if GENERATION in folder else CONFIG
        config, generation = folder.json(CONFIG), folder.json(source)
        with folder.reading(CONFIG):
            refusals.check_files(folder.name, config, generation)
            self._describe(AutoConfig.from_pretrained(folder.path, trust_remote_code=False))
        if self.adapter:
            self.config.vocab_size = self.adapter.vocabulary or self.config.vocab_size
        self.generation_settings, self.generation_file = generation, f"{source} of {folder.name}"
        self.tokenizer = tokenizer.load_tokenizer(named if tokenizer.words_file(named) else folder)

    @cached_property
    def weights(self) -> Weights:
        if self._gguf_weights:
            return self._gguf_weights
        stored = SafetensorsWeights(self.folder, self._whole, self.family, self.adapter)
        if self.rounding and self.family:
            return RoundedWeights(stored, self.family, self.rounding, self.words)
        return stored

    @property
    def words(self) -> int:
        """The number of weights in the embedding."""
        return int(self.config.vocab_size * self.config.hidden_size)

    @cached_property
    def multiplied(self) -> int:
        """The number of weights that a pass multiplies by: all but an embedding of its own."""
        if self.family:
            return count_weights(self.config, self.family, self.attention) + self.words
        with self.folder.reading(CONFIG), torch.device("meta"):
            if self.config.num_hidden_layers > MOST_LAYERS:
                raise ValueError(f"It has over {MOST_LAYERS:,} layers.")
            built = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(self._whole))
        return int(built.num_parameters()) - self._untied_words

    @property
    def _untied_words(self) -> int:
        return 0 if getattr(self._whole, "tie_word_embeddings", True) else self.words

    @property
    def weight_bytes(self) -> int:
        """Worked out from the settings, so it is known before the weights are fetched."""
        if self._gguf_weights:
            return self._gguf_weights.bytes
        dtype = self._whole.dtype if self._whole.dtype in WEIGHT_TYPES.values() else torch.bfloat16
        bits = ROUNDINGS.get(self.rounding or "", 8 * dtype.itemsize)
        return int((self.multiplied + self._untied_words) * bits / 8)

    @property
    def fingerprint(self) -> str:
        return self.weights.fingerprint
