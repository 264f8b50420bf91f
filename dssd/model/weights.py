"""A checkpoint's tensors, from the files that transformers would read."""

import hashlib
from contextlib import ExitStack
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import torch
from safetensors import safe_open

from dssd.errors import InputError, quoted
from dssd.model.folder import Folder

WEIGHT_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
EMBEDDING, OUTPUT = "model.embed_tokens.weight", "lm_head.weight"


class _Place(NamedTuple):
    file: str
    key: str
    dtype: str


class Weights:
    """Making one downloads the files."""

    def __init__(self, folder: Folder, config: Any) -> None:
        self._folder, self._places = folder, dict[str, _Place]()
        self._checked = set[str]()
        for file in _choose_files(folder, getattr(config, "transformers_weights", None)):
            if file not in folder:
                raise InputError(f"{folder.name} has no {file}. Only safetensors are read.")
            with folder.reading(file), safe_open(folder.path / file, "pt") as opened:
                for key in opened.keys():  # noqa: SIM118 (it is no mapping)
                    # A model that was saved without its output layer has no prefix.
                    name = key if key.startswith(("model.", "lm_head.")) else f"model.{key}"
                    self._places[name] = _Place(file, key, opened.get_slice(key).get_dtype())
        self._may_tie = bool(config.tie_word_embeddings)
        if self._may_tie and EMBEDDING not in self._places and OUTPUT in self._places:
            self._places[EMBEDDING] = self._places.pop(OUTPUT)

    @cached_property
    def tied(self) -> bool:
        """Whether the embedding is the output matrix too. If both were saved, they may differ."""
        if self._may_tie and OUTPUT in self._places:
            return torch.equal(self._read(OUTPUT), self._read(EMBEDDING))
        return self._may_tie

    @property
    def dtype(self) -> torch.dtype:
        """That of most tensors, which need not be the one in config.json."""
        kinds = [place.dtype for place in self._places.values()]
        return WEIGHT_TYPES.get(max(set(kinds), key=kinds.count, default=""), torch.bfloat16)

    def tensor(self, name: str, *shape: int) -> torch.Tensor:
        tensor, model = self._read(name), self._folder.name
        if tensor.dtype not in WEIGHT_TYPES.values() or tensor.shape != shape:
            raise InputError(
                f"{name} in {model} is {tensor.dtype} {list(tensor.shape)}. Its config.json "
                f"calls for {list(shape)}, in bfloat16, float16 or float32."
            )
        if name not in self._checked and not torch.stack(tensor.aminmax()).isfinite().all():
            file = self._places[name].file
            raise InputError(f"{name} in {file} of {model} holds a NaN or an infinity.")
        self._checked.add(name)
        return tensor

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the start of every tensor: it tells models apart wherever they are stored."""
        digest, folder = hashlib.sha256(), self._folder
        with folder.reading(), ExitStack() as stack:
            names = {place.file for place in self._places.values()}
            files = {n: stack.enter_context(safe_open(folder.path / n, "pt")) for n in names}
            for name, (file, key, _) in sorted(self._places.items()):
                if name.endswith(".weight"):
                    digest.update(files[file].get_slice(key)[:1].float().numpy().tobytes())
        return digest.hexdigest()[:16]

    def _read(self, name: str) -> torch.Tensor:
        if name not in self._places:
            raise InputError(f"{self._folder.name} has no tensor {name}.")
        file, key, _ = self._places[name]
        # Opened anew each time, so that pages already read do not stay mapped.
        with self._folder.reading(file), safe_open(self._folder.path / file, "pt") as opened:
            tensor: torch.Tensor = opened.get_tensor(key)
        return tensor


def _choose_files(folder: Folder, named: str | None) -> list[str]:
    """The file that config.json names, or else the single file, or else the index's shards.
    Saving one way leaves the files of the other behind, so the order matters."""
    if named:
        _check_name(folder, named, "config.json")
        folder.fetch(named)
    elif INDEX not in folder or folder.is_known_to_lack(SINGLE):
        folder.fetch(SINGLE)
    if not named and SINGLE not in folder:
        folder.fetch(INDEX)
    entry = named or (INDEX if INDEX in folder and SINGLE not in folder else SINGLE)
    if not entry.endswith(".json") or entry not in folder:
        return [entry]
    places = folder.json(entry).get("weight_map")
    if not (isinstance(places, dict) and places):
        raise InputError(f"{entry} of {folder.name} has no weight_map.")
    for shard in places.values():
        _check_name(folder, shard, entry)
    shards = sorted(set(places.values()))
    folder.fetch(*shards)
    return shards


def _check_name(folder: Folder, file: Any, source: str) -> None:
    path = PurePosixPath(file) if isinstance(file, str) else None
    if path is None or path.is_absolute() or ".." in path.parts:
        raise InputError(f"{source} of {folder.name} names {quoted(file)}, outside its folder.")
