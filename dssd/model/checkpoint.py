"""Finds a model on the Hub or in a folder, checks that it can be run, and reads its tensors."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import AutoConfig, AutoTokenizer

from dssd.errors import InputError, first_line
from dssd.model.architecture import count_weights, read_attention, refuse_unsupported
from dssd.model.hub import fetch_settings, fetch_weights
from dssd.progress import Progress, silent

WEIGHT_TYPES = (torch.bfloat16, torch.float16, torch.float32)


class Checkpoint:
    """A model's files. Weights are fetched only when first asked for."""

    def __init__(self, name: str | os.PathLike[str], progress: Progress = silent) -> None:
        self.name, self._progress = os.fspath(name), progress
        self._local = Path(self.name).expanduser().is_dir()
        # For records that may be shared, which should not give away where a folder is.
        self.label = Path(self.name).expanduser().resolve().name if self._local else self.name
        # For finding it again from another working directory.
        self.address = str(Path(self.name).expanduser().resolve()) if self._local else self.name
        with self._reading():
            self.folder = Path(self.name).expanduser() if self._local else fetch_settings(self.name)
            if (self.folder / "adapter_config.json").is_file():
                raise InputError(
                    f"{self.name} is a LoRA adapter. Merge it into its base model first, "
                    "with PEFT's merge_and_unload, and save that to a folder of its own."
                )
            if not (self.folder / "config.json").is_file():
                raise InputError(f"{self.name!r} has no config.json, so it is not a model folder.")
            config = self._json("config.json")
            # Like transformers, it finds an older checkpoint's settings in config.json.
            separate = (self.folder / "generation_config.json").is_file()
            self.generation_settings = self._json("generation_config.json") if separate else config
            refuse_unsupported(self.name, config, self.generation_settings)
            self.config: Any = AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
            self.attention = read_attention(self.name, self.config)
            self.tokenizer: Any = AutoTokenizer.from_pretrained(
                self.folder, trust_remote_code=False
            )

    @property
    def end_ids(self) -> frozenset[int]:
        ids = self.generation_settings.get("eos_token_id", self.config.eos_token_id)
        return frozenset([ids] if isinstance(ids, int) else ids or ())

    @property
    def weight_bytes(self) -> int:
        """Worked out from the settings, so it is known before the weights are fetched."""
        dtype = self.config.dtype if self.config.dtype in WEIGHT_TYPES else torch.bfloat16
        return count_weights(self.config, self.attention) * int(dtype.itemsize)

    def tensor(self, name: str, *shape: int) -> torch.Tensor:
        if name not in self._files:
            raise InputError(f"{self.name} has no tensor {name}.")
        # Opened anew each time, so that pages already read do not stay mapped.
        with self._reading(), safe_open(self._files[name], "pt") as file:
            tensor: torch.Tensor = file.get_tensor(name)
        if tensor.dtype not in WEIGHT_TYPES or tensor.shape != shape:
            raise InputError(
                f"{name} in {self.name} is {tensor.dtype} {list(tensor.shape)}. Its config.json "
                f"calls for {list(shape)}, in bfloat16, float16 or float32."
            )
        return tensor

    def fetch(self) -> None:
        """Download the weights now, if they are not here."""
        _ = self._files

    def __contains__(self, name: str) -> bool:
        return name in self._files

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the start of every tensor: it tells models apart wherever they are stored."""
        digest = hashlib.sha256()
        with ExitStack() as stack:
            paths = set(self._files.values())
            files = {path: stack.enter_context(safe_open(path, "pt")) for path in paths}
            for name, path in sorted(self._files.items()):
                if name.endswith(".weight"):
                    digest.update(files[path].get_slice(name)[:1].float().numpy().tobytes())
        return digest.hexdigest()[:16]

    @cached_property
    def tokenizer_hash(self) -> str:
        vocabulary = sorted(self.tokenizer.get_vocab().items())
        return hashlib.sha256(json.dumps(vocabulary).encode()).hexdigest()[:16]

    @cached_property
    def _files(self) -> dict[str, Path]:
        files: dict[str, Path] = {}
        with self._reading():
            shards = set(self._json("model.safetensors.index.json").get("weight_map", {}).values())
            names = sorted(shards) or ["model.safetensors"]
            if not self._local:
                fetch_weights(self.name, self.folder, names, self._progress)
            for path in (self.folder / name for name in names):
                if not path.is_file():
                    raise InputError(f"{self.name} has no {path.name}. Only safetensors are read.")
                with safe_open(path, "pt") as file:
                    files |= dict.fromkeys(file.keys(), path)
        return files

    def _json(self, name: str) -> dict[str, Any]:
        path = self.folder / name
        return json.loads(path.read_bytes()) if path.is_file() else {}

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # each library has its own kinds, and tokenizers has none
            raise InputError(f"Cannot load the model {self.name!r}. {first_line(error)}") from error
