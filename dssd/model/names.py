"""What a model's name stands for: safetensors, perhaps to be rounded, or a GGUF file."""

import re
from pathlib import Path
from typing import NamedTuple

from dssd.errors import InputError
from dssd.model import hub
from dssd.model.weights import ROUNDINGS
from dssd.progress import Progress

TYPED = re.compile(r"(.+):((?:UD-)?(?:I?Q|TQ|B?F|MXFP)\d\w*)", re.IGNORECASE)


class Source(NamedTuple):
    name: str  # of a folder or a repository
    rounding: str | None = None
    gguf: Path | None = None


def resolve(name: str, progress: Progress) -> Source:
    """A GGUF file on the Hub is downloaded, since its settings are in it."""
    if name.lower().endswith(".gguf") or Path(name).expanduser().is_file():
        return Source(name, gguf=Path(name).expanduser())
    if Path(name).expanduser().is_dir() or not (typed := TYPED.fullmatch(name)):
        return Source(name)
    base, type_ = typed[1], typed[2].upper()
    if (folder := Path(base).expanduser()).is_file() or base.lower().endswith(".gguf"):
        raise InputError(f"{base} is a file, which has its own type. Leave out :{typed[2]}.")
    local = folder.is_dir()
    files = (
        _files_in(folder)
        if local
        else _files_in(cached)
        if (cached := hub.cached_folder(base))
        else []
    )
    rounds = type_ in ROUNDINGS
    if (
        not local
        and not _of_type(files, type_)
        and not (rounds and "config.json" in files and not gguf_types(files))
    ):
        files = hub.list_files(base)
    if found := _of_type(files, type_):
        path = folder / found[0] if local else hub.fetch_gguf(base, found, progress)
        return Source(name, gguf=path)
    if offered := gguf_types(files):
        raise InputError(f"{base} has no {type_} file. It has: {', '.join(offered)}.")
    if not rounds:
        raise InputError(
            f"{base} has no GGUF files, and can be rounded only to {' or '.join(ROUNDINGS)}."
        )
    return Source(base, rounding=type_)


def _files_in(folder: Path) -> list[str]:
    return [
        path.relative_to(folder).as_posix()
        for path in (*folder.glob("*"), *folder.glob("*/*.gguf"))
    ]


def _type_of(file: str) -> str | None:
    pattern = r"(?:^|[-._/])((?:UD-)?(?:I?Q|TQ|B?F|MXFP)\d\w*)(?:-\d{5}-OF-\d{5})?\.GGUF$"
    found = re.search(pattern, file.upper().replace("FP16", "F16"))
    return found[1] if found and "mmproj" not in file.lower() else None


def gguf_types(files: list[str]) -> list[str]:
    return sorted({type_ for file in files if (type_ := _type_of(file))})


def _of_type(files: list[str], type_: str) -> list[str]:
    """One model's files. The same model may be there both whole and split."""
    found = sorted((file for file in files if _type_of(file) == type_), key=lambda f: (len(f), f))
    if not found:
        return []
    from dssd.model.gguf.file import SPLIT, split_names  # here, so that other models need no `gguf`

    if len(models := {SPLIT.sub("", file) for file in found}) > 1:
        raise InputError(
            f"Several files are {type_}. Download one, and name it: {', '.join(sorted(models))}."
        )
    return split_names(found[0])
