"""Which pack a model gets: the one that is named, its own, or one that it can borrow."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import Any, Literal

from dssd.errors import InputError
from dssd.files import home
from dssd.model import hub
from dssd.model.checkpoint import Checkpoint
from dssd.model.tokenizer import extends, vocabulary_hash
from dssd.pack.stored import MANIFEST, Pack

SHIPPED = Path(str(resources.files("dssd")), "packs")


def describe(checkpoint: Checkpoint) -> dict[str, Any]:
    """What a pack records of its model. A fine-tune differs in name and fingerprint only."""
    config = checkpoint.config
    return {
        "name": checkpoint.label,
        "fingerprint": checkpoint.fingerprint,
        "hidden_size": config.hidden_size,
        "layers": config.num_hidden_layers,
        "vocabulary_size": config.vocab_size,
        "tokenizer": vocabulary_hash(checkpoint.tokenizer),
    }


def mismatch(pack: Pack, checkpoint: Checkpoint) -> str | None:
    """Why the pack cannot serve this model, if it cannot."""
    theirs, ours = pack.model, describe(checkpoint)
    largest = int(pack.head.frequent.max()) if pack.head else 0
    largest = max(largest, int(pack.phrases.ids.max()) if pack.phrases else 0)
    fits = {key: theirs.get(key) == ours[key] for key in ("hidden_size", "layers")}
    # A fine-tune may have added tokens, which the head then scores once the text has them.
    fits["vocabulary_size"] = largest < ours["vocabulary_size"]
    size, hashed = theirs.get("vocabulary_size", 0), theirs.get("tokenizer", "")
    fits["tokenizer"] = extends(checkpoint.tokenizer, hashed, size)
    wrong = next((key for key, fit in fits.items() if not fit), None)
    return wrong and f"its {wrong} is {theirs.get(wrong)}, not {ours[wrong]}"


def user_folder(checkpoint: Checkpoint) -> Path:
    """Where a pack for this model is saved by default, and looked for first."""
    return home() / "packs" / checkpoint.fingerprint


def _manifests(folder: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    for manifest in sorted(folder.glob(f"*/{MANIFEST}")):
        with suppress(OSError, ValueError, KeyError, TypeError):  # it is named if it is ever used
            yield manifest.parent, dict(json.loads(manifest.read_bytes())["model"])


def shipped_packs(key: str, value: str) -> Iterator[Pack]:
    """Those whose model has this fingerprint, tokenizer or name."""
    return (Pack.load(folder) for folder, model in _manifests(SHIPPED) if model[key] == value)


def own_pack(checkpoint: Checkpoint, public: bool = False) -> Pack | None:
    """The user's for exactly this model, or else a shipped one."""
    if ((folder := user_folder(checkpoint)) / MANIFEST).is_file():
        pack = Pack.load(folder)
        if not (public and pack.private):
            return pack
        logging.getLogger("dssd").warning(
            f"The pack in {folder} holds text from your prompts, so it is not served. "
            "To serve it, pass that folder as --pack."
        )
    return next(shipped_packs("fingerprint", checkpoint.fingerprint), None)


def named_pack(named: str | os.PathLike[str]) -> Pack:
    """From a folder, from a Hub repository that holds one, or that of a model."""
    name, folder = os.fspath(named), Path(named).expanduser()
    if (folder / MANIFEST).is_file() or (folder.is_dir() and not any(folder.glob("*config.json"))):
        return Pack.load(folder)
    if pack := next(shipped_packs("name", name), None):
        return pack
    if not folder.exists() and ":" not in name and (fetched := hub.fetch_pack(name, MANIFEST)):
        # A stranger's pack does not choose what else is downloaded.
        return replace(Pack.load(fetched), draft_model=None)
    if pack := own_pack(Checkpoint(name), public=True):
        return pack
    raise InputError(f"{name} holds no pack, and is no model that has one.")


def _borrowed_pack(checkpoint: Checkpoint) -> Pack | None:
    """One of equal shapes and tokenizer, as that of a fine-tune's base is. Never a private one."""
    config = checkpoint.config
    for folder, model in (*_manifests(SHIPPED), *_manifests(home() / "packs")):
        if (model.get("hidden_size"), model.get("layers")) == (
            config.hidden_size,
            config.num_hidden_layers,
        ):
            with suppress(InputError):
                if not ((pack := Pack.load(folder)).private or mismatch(pack, checkpoint)):
                    return pack
    return None


def find_pack(
    checkpoint: Checkpoint,
    named: str | os.PathLike[str] | Literal[False] | None = None,
    public: bool = False,
) -> Pack | None:
    """For `public` use, a private pack has to be named by its folder."""
    if named is None:
        return own_pack(checkpoint, public) or _borrowed_pack(checkpoint)
    if named is False or (named == "none" and not Path("none").is_dir()):
        return None
    if cause := mismatch(pack := named_pack(named), checkpoint):
        raise InputError(f"The pack in {named} does not fit {checkpoint.name}: {cause}.")
    return pack
