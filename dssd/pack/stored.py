"""A pack: what `dssd train` makes for one model. docs/training.md describes the files."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors import numpy as arrays
from safetensors.torch import load, save

from dssd.errors import InputError
from dssd.files import write_atomically
from dssd.kernels.protocol import Linear, Norm
from dssd.model.head import Head, HeadShape
from dssd.pack.phrases import Phrases
from dssd.pack.scorer import Scorer

FORMAT = 3
MANIFEST = "pack.json"


@dataclass(frozen=True)
class Exit:
    """The head at one exit layer. A token's probability of being the model's greedy pick is
    `coverage * softmax(sharpness * logits + familiarity * rarity of the tokens in the text)`.
    """

    sharpness: float  # for the token after a verified one
    sharpness_ahead: float  # for the token after a drafted one
    familiarity: float
    # Accuracy on held-out answers.
    top_1: float
    top_4: float
    top_1_ahead: float


@dataclass(frozen=True)
class TrainedHead:
    shape: HeadShape
    weights: Head[Linear]
    frequent: torch.Tensor  # the ids that it always scores, commonest first
    coverage: float
    exits: Mapping[int, Exit]  # by layer

    def tensors(self) -> dict[str, torch.Tensor]:
        found = {"frequent": self.frequent.int()}
        for name, linear in self.weights.parts().items():
            parts = {key: vars(linear)[key] for key in ("weight", "bias", "scale")}
            for key, part in (
                parts | {"norm": linear.norm.weight if linear.norm else None}
            ).items():
                if part is not None:
                    found[f"{name}.{key}"] = part.cpu().contiguous().clone()
        return found

    def settings(self) -> dict[str, Any]:
        return {
            "head": asdict(self.shape),
            "coverage": self.coverage,
            "exits": {layer: asdict(each) for layer, each in self.exits.items()},
            "middle_layers": list(self.weights.from_middle),
        }


@dataclass(frozen=True)
class Pack:
    model: Mapping[str, Any]  # from `describe`
    head: TrainedHead | None  # a model that runs through transformers has none
    recipe: Mapping[str, Any]
    phrases: Phrases | None = None
    scorer: Scorer | None = None
    draft_model: str | None = None
    user_prompts: tuple[str, ...] = ()  # hashes of those that its text derives from
    private: bool = False  # its drafts may quote a user's prompts

    @property
    def exits(self) -> Mapping[int, Exit]:
        return self.head.exits if self.head else {}

    def save(self, folder: Path) -> None:
        tensors = self.head.tensors() if self.head else {}
        if self.scorer:
            tensors["judge.inner"] = torch.tensor(self.scorer.inner)
            tensors["judge.outer"] = torch.tensor(self.scorer.outer)
        files = {"head": save(tensors)}
        if self.phrases:
            files["phrases"] = arrays.save(vars(self.phrases))
        hashes = {kind: hashlib.sha256(data).hexdigest() for kind, data in files.items()}
        manifest = {
            "format": FORMAT,
            "model": self.model,
            "sha256": hashes,
            **(self.head.settings() if self.head else {"head": None}),
            "judge": self.scorer and self.scorer.kinds,
            "draft_model": self.draft_model,
            "recipe": self.recipe,
            "private": self.private,
            "user_prompts": self.user_prompts,
        }
        # The manifest goes last and names its tensors, so an older pack stays whole until then.
        paths = {kind: folder / _file_name(kind, digest) for kind, digest in hashes.items()}
        for kind, data in files.items():
            write_atomically(paths[kind], data)
        write_atomically(folder / MANIFEST, f"{json.dumps(manifest, indent=2)}\n".encode())
        for kind in ("head", "phrases"):
            for older in set(folder.glob(f"{kind}-{'[0-9a-f]' * 12}.safetensors")):
                if older != paths.get(kind):
                    older.unlink()

    @staticmethod
    def load(folder: Path) -> "Pack":
        try:
            manifest = json.loads((folder / MANIFEST).read_bytes())
            if manifest["format"] > FORMAT:
                raise ValueError(f"its format {manifest['format']} needs a newer DSSD")
            if manifest["format"] == 1:
                return _parse(*_from_format_1(folder, manifest), None)
            hashes, phrases = manifest["sha256"], None
            if "phrases" in hashes:
                phrases = Phrases(**arrays.load(_read(folder, "phrases", hashes["phrases"])))
            return _parse(manifest, load(_read(folder, "head", hashes["head"])), phrases)
        except (OSError, ValueError, KeyError, TypeError, AttributeError, SafetensorError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise InputError(f"Cannot read the pack in {folder}: {cause}") from error


def _file_name(kind: str, digest: str) -> str:
    return f"{kind}-{digest[:12]}.safetensors"


def _read(folder: Path, kind: str, digest: str) -> bytes:
    """Packs in one folder may share a file, which then lies beside them."""
    name = _file_name(kind, digest)
    shared = folder.resolve().parent / name
    data = (shared if shared.is_file() else folder / name).read_bytes()
    if hashlib.sha256(data).hexdigest() != digest:
        raise ValueError(f"its {kind} file is damaged")
    return data


def _parse_head(manifest: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> TrainedHead:
    def linear(name: str) -> Linear:
        scale, bias, norm = (tensors.get(f"{name}.{key}") for key in ("scale", "bias", "norm"))
        plain = Linear(tensors[f"{name}.weight"], bias, scale, None if norm is None else Norm(norm))
        return replace(plain, activation="silu", gated=True) if name == "gate_up" else plain

    exits = {int(layer): Exit(**each) for layer, each in manifest["exits"].items()}
    read = [layer for layer in exits if layer or "from_exit_0.weight" in tensors]
    return TrainedHead(
        HeadShape(**manifest["head"]),
        Head.from_parts(linear, read, manifest.get("middle_layers", ())),
        tensors["frequent"].long(),
        manifest["coverage"],
        exits,
    )


def _parse(
    manifest: Mapping[str, Any], tensors: Mapping[str, torch.Tensor], phrases: Phrases | None
) -> Pack:
    scorer = None
    if kinds := manifest["judge"]:
        inner, outer = (np.array(tensors[f"judge.{key}"].numpy()) for key in ("inner", "outer"))
        scorer = Scorer(tuple(kinds), inner, outer)
    return Pack(
        manifest["model"],
        None if manifest["head"] is None else _parse_head(manifest, tensors),
        manifest["recipe"],
        phrases,
        scorer,
        manifest["draft_model"],
        tuple(manifest["user_prompts"]),
        bool(manifest.get("private") or manifest["user_prompts"]),
    )


def _from_format_1(
    folder: Path, manifest: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """Format 1 has a head for one exit layer, and nothing else."""
    shape, fit = dict(manifest["head"]), {**manifest["calibration"], **manifest["held_out"]}
    layer, tensors = shape.pop("exit_layer"), load(_read(folder, "head", shape.pop("sha256")))
    coverage, _ = fit.pop("coverage"), fit.pop("tokens")
    changes = {"head": shape, "coverage": coverage, "exits": {layer: {**fit, "familiarity": 0.0}}}
    return {**manifest, **changes, "judge": None, "draft_model": None, "user_prompts": ()}, {
        name.replace("from_exit", f"from_exit_{layer}"): tensor for name, tensor in tensors.items()
    }
