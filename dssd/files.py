"""Where DSSD keeps what it makes, and how it reads and writes files."""

import errno
import hashlib
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile

from dssd.errors import InputError


def home() -> Path:
    """Holds trained packs and unfinished training: DSSD_HOME, or the user's data folder."""
    if chosen := os.environ.get("DSSD_HOME"):
        return Path(chosen)
    import platformdirs  # here, so that `make gpu-check` can do without it

    return Path(platformdirs.user_data_dir("dssd", False))


def read_text(file: str | os.PathLike[str] | int, name: str) -> str:
    """UTF-8, with line ends as LF. `name` begins the message if it is anything else."""
    try:
        with open(file, encoding="utf-8-sig", closefd=not isinstance(file, int)) as opened:
            text = opened.read()
        # UTF-16 and ISO 2022 can pass for UTF-8, but they show by these.
        if not (sign := re.search(r"\x00|\x1b\$", text)):
            return text
        line = text.count("\n", 0, sign.start()) + 1
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from error
    raise InputError(f"{name}, line {line}: this is not UTF-8 text. Save it as UTF-8.")


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write to {path}: {error.strerror}.") from error


def is_stream(path: Path) -> bool:
    """A pipe or a device, which can be written to but must not be replaced."""
    return path.is_fifo() or path.is_char_device()


def check_writable(folder: Path, size: int = 1) -> None:
    """Fail now, not after an hour's work, if a file of this many bytes will not fit."""
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryFile(dir=folder) as file:
            file.truncate(size)
        if shutil.disk_usage(folder).free < size:
            raise OSError(errno.ENOSPC, f"It needs {size / 1e6:,.1f} MB of free space")


def digest(*parts: object) -> str:
    """A short name for a file that belongs to these."""
    return hashlib.sha256(" ".join(map(str, parts)).encode()).hexdigest()[:12]


def write_atomically(path: Path, data: bytes) -> None:
    """An interrupted write leaves the old file, never half of the new one."""
    with writing_to(path):
        if is_stream(path):
            path.write_bytes(data)
            return
        target = path.resolve()  # a link stays a link
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".dssd-{secrets.token_hex(8)}")
        try:
            partial.touch()
            if target.exists():
                shutil.copymode(target, partial)
            partial.write_bytes(data)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
