"""A pack: what `dssd train` makes for one model. docs/training.md describes the files."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save

from dssd.errors import InputError
from dssd.files import home, write_atomically
from dssd.kernels.protocol import Linear
from dssd.model.checkpoint import Checkpoint
from dssd.model.head import Head, HeadShape

FORMAT = 1
MANIFEST = "pack.json"


@dataclass(frozen=True)
class Calibration:
    """`coverage * softmax(sharpness * logits)` is the chance of being the model's greedy pick."""

    coverage: float
    sharpness: float  # for the token after a verified one
    sharpness_ahead: float  # for the token after a drafted one


@dataclass(frozen=True)
class Pack:
    model: Mapping[str, Any]  # from `describe`
    shape: HeadShape
    head: Head[Linear]
    frequent: torch.Tensor  # the ids that the head always scores
    calibration: Calibration
    recipe: Mapping[str, Any]
    held_out: Mapping[str, float]

    def save(self, folder: Path) -> None:
        tensors = {"frequent": self.frequent.int()}
        for name, linear in self.head.parts().items():
            tensors |= {
                f"{name}.{key}": part.cpu().clone() for key, part in linear.tensors().items()
            }
        data = save(tensors)
        manifest = {
            "format": FORMAT,
            "model": self.model,
            "head": {"sha256": hashlib.sha256(data).hexdigest(), **asdict(self.shape)},
            "calibration": asdict(self.calibration),
            "recipe": self.recipe,
            "held_out": self.held_out,
        }
        # The manifest goes last and names its tensors, so an older pack stays whole until then.
        path = _head_path(folder, manifest)
        write_atomically(path, data)
        write_atomically(folder / MANIFEST, f"{json.dumps(manifest, indent=2)}\n".encode())
        for older in set(folder.glob(f"head-{'[0-9a-f]' * 12}.safetensors")) - {path}:
            older.unlink()

    @staticmethod
    def load(folder: Path) -> "Pack":
        try:
            manifest = json.loads((folder / MANIFEST).read_bytes())
            if manifest["format"] > FORMAT:
                raise ValueError(f"its format {manifest['format']} needs a newer DSSD")
            data, shape = _head_path(folder, manifest).read_bytes(), dict(manifest["head"])
            if hashlib.sha256(data).hexdigest() != shape.pop("sha256"):
                raise ValueError("the head's file is damaged")
            tensors = load(data)

            def linear(name: str) -> Linear:
                scale, bias, norm = (tensors.get(f"{name}.{k}") for k in ("scale", "bias", "norm"))
                return Linear(tensors[f"{name}.weight"], bias, scale, norm, gated=name == "gate_up")

            return Pack(
                manifest["model"],
                HeadShape(**shape),
                Head.from_parts(linear),
                tensors["frequent"].long(),
                Calibration(**manifest["calibration"]),
                manifest["recipe"],
                manifest["held_out"],
            )
        except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise InputError(f"Cannot read the pack in {folder}: {cause}") from error


def _head_path(folder: Path, manifest: Mapping[str, Any]) -> Path:
    return folder / f"head-{manifest['head']['sha256'][:12]}.safetensors"


def describe(checkpoint: Checkpoint) -> dict[str, Any]:
    """What a pack records of its model. A fine-tune differs in name and fingerprint only."""
    config, vocabulary = checkpoint.config, sorted(checkpoint.tokenizer.get_vocab().items())
    return {
        "name": checkpoint.label,
        "fingerprint": checkpoint.fingerprint,
        "hidden_size": config.hidden_size,
        "layers": config.num_hidden_layers,
        "vocabulary_size": config.vocab_size,
        "tokenizer": hashlib.sha256(json.dumps(vocabulary).encode()).hexdigest()[:16],
    }


def user_folder(checkpoint: Checkpoint) -> Path:
    """Where a pack for this model is saved by default, and looked for first."""
    return home() / "packs" / checkpoint.fingerprint


def find_pack(checkpoint: Checkpoint, named: str | os.PathLike[str] | None = None) -> Pack | None:
    """The named pack; or else the user's own for exactly this model, or a shipped one."""
    if named is not None:
        pack = Pack.load(Path(named).expanduser())
        for key, value in describe(checkpoint).items():
            if key not in ("name", "fingerprint") and pack.model.get(key) != value:
                raise InputError(
                    f"The pack in {named} does not fit {checkpoint.name}: its {key} is "
                    f"{pack.model.get(key)}, not {value}."
                )
        return pack
    if (user_folder(checkpoint) / MANIFEST).is_file():
        return Pack.load(user_folder(checkpoint))
    for manifest in Path(str(resources.files("dssd")), "packs").glob(f"*/{MANIFEST}"):
        if json.loads(manifest.read_bytes())["model"]["fingerprint"] == checkpoint.fingerprint:
            return Pack.load(manifest.parent)
    return None
