"""A checkpoint's tensors, from the files that transformers would read."""

import hashlib
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from math import prod
from pathlib import PurePosixPath
from typing import Any, NamedTuple, Protocol

import torch
from safetensors import safe_open

from dssd.errors import InputError, quoted
from dssd.kernels.blocks import BLOCK
from dssd.kernels.protocol import Weight
from dssd.model.adapter import Adapter
from dssd.model.family import OUTPUT, Family
from dssd.model.folder import Folder

WEIGHT_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
ROUNDINGS = {"Q8_0": 8.5, "Q4_0": 4.5}  # bits for each weight
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


class _Place(NamedTuple):
    file: str
    key: str
    dtype: str
    size: int


class Weights(Protocol):
    """A model's tensors, by the names that transformers gives them."""

    @property
    def type(self) -> str:
        """Such as BF16 or Q4_K_M."""

    @property
    def tied(self) -> bool:
        """Whether the embedding is the output matrix too."""

    @property
    def count(self) -> int: ...

    @property
    def bytes(self) -> int:
        """Once they are loaded, by kernels that keep their type."""

    @property
    def fingerprint(self) -> str:
        """A hash of the start of every tensor: it tells models apart wherever they are stored."""

    def tensor(self, name: str, *shape: int) -> Weight: ...


def rounded_type(type_: str, part: str | None, shape: Sequence[int]) -> str | None:
    """Of one tensor in a model of this type. The output matrix suffers most, and keeps 8 bits."""
    if len(shape) == 1 or shape[1] % BLOCK or part == "positions":
        return None
    return "Q8_0" if part in ("embedding", "output") else type_


class RoundedWeights:
    """Another model's matrices, rounded as llama.cpp would round them."""

    def __init__(self, source: Weights, family: Family, type_: str, words: int) -> None:
        """`words` is the number of weights in the embedding."""
        self._source, self.type, self.tied, self.count = source, type_, source.tied, source.count
        self._family, outside = family, words * (1 if self.tied else 2)
        self.bytes = (
            int((self.count - outside) * ROUNDINGS[type_] + outside * ROUNDINGS["Q8_0"]) // 8
        )
        self.fingerprint = f"{source.fingerprint}-{type_.lower()}"

    def tensor(self, name: str, *shape: int) -> Weight:
        from dssd.model.gguf import types  # here, so that other models need no `gguf`

        tensor = self._source.tensor(name, *shape)
        type_ = rounded_type(self.type, self._family.part(name), shape)
        return types.decode(type_, types.encode(type_, tensor)) if type_ else tensor


class SafetensorsWeights:
    """Making one downloads the files. Without a family, it gives only their figures."""

    def __init__(
        self, folder: Folder, config: Any, family: Family | None, adapter: Adapter | None = None
    ) -> None:
        self._folder, self._places = folder, dict[str, _Place]()
        self._family, self._adapter, self._checked = family, adapter, set[str]()
        for file in _choose_files(folder, getattr(config, "transformers_weights", None)):
            if file not in folder:
                raise InputError(f"{folder.name} has no {file}. Only safetensors are read.")
            with folder.reading(file), safe_open(folder.path / file, "pt") as opened:
                for key in opened.keys():  # noqa: SIM118 (it is no mapping)
                    part, name = opened.get_slice(key), family.usual_name(key) if family else key
                    self._places[name] = _Place(file, key, part.get_dtype(), prod(part.get_shape()))
        self._embedding = family.name("embedding") if family else ""
        self._may_tie = bool(family and config.tie_word_embeddings)
        if self._may_tie and self._embedding not in self._places and OUTPUT in self._places:
            self._places[self._embedding] = self._places.pop(OUTPUT)
        if adapter and family:
            adapter.name_tensors(family.usual_name, [self._embedding, OUTPUT] * self._may_tie)
            if self._may_tie and adapter.changes.keys() & {OUTPUT, self._embedding}:
                self._places.setdefault(OUTPUT, self._places[self._embedding])
            adapter.check_fits(list(filter(family.part, self._places)))

    @cached_property
    def tied(self) -> bool:
        """Whether the embedding is the output matrix too. If both were saved, they may differ."""
        if self._may_tie and OUTPUT in self._places:
            return torch.equal(self._read(OUTPUT), self._read(self._embedding))
        return self._may_tie

    @property
    def type(self) -> str:
        """That of most tensors, which need not be the one in config.json."""
        kinds = [place.dtype for place in self._used()]
        return max(set(kinds), key=kinds.count, default="BF16")

    @property
    def count(self) -> int:
        twice = self._places[OUTPUT].size if self.tied and OUTPUT in self._places else 0
        return sum(place.size for place in self._used()) - twice

    @property
    def bytes(self) -> int:
        return self.count * WEIGHT_TYPES.get(self.type, torch.bfloat16).itemsize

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
        digest, folder = hashlib.sha256(), self._folder
        with folder.reading(), ExitStack() as stack:
            names = {place.file for place in self._places.values()}
            files = {n: stack.enter_context(safe_open(folder.path / n, "pt")) for n in names}
            for name, (file, key, *_) in sorted(self._places.items()):
                if name.endswith(".weight"):
                    digest.update(files[file].get_slice(key)[:1].float().numpy().tobytes())
        digest.update(self._adapter.fingerprint.encode() if self._adapter else b"")
        return digest.hexdigest()[:16]

    def stored(self, name: str) -> torch.Tensor | None:
        """In its own type, if the model has it."""
        return (
            self._read(name)
            if name in self._places and not (name == OUTPUT and self.tied)
            else None
        )

    def _used(self) -> list[_Place]:
        family = self._family
        return [place for name, place in self._places.items() if not family or family.part(name)]

    def _read(self, name: str) -> torch.Tensor:
        if name not in self._places:
            raise InputError(f"{self._folder.name} has no tensor {name}.")
        file, key, *_ = self._places[name]
        # Opened anew each time, so that pages already read do not stay mapped.
        with self._folder.reading(file), safe_open(self._folder.path / file, "pt") as opened:
            tensor: torch.Tensor = opened.get_tensor(key)
            assert self._family
            part = str(self._family.part(name))
            transposed = part in self._family.transposed
            if self._adapter:
                tensor = self._adapter.merged(name, tensor, transposed)
            return self._family.arrange(part, tensor.t().contiguous() if transposed else tensor)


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
