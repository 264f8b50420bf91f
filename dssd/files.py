"""Where DSSD keeps what it makes, and how it writes it."""

import os
from pathlib import Path
from tempfile import TemporaryFile

from dssd.errors import InputError


def home() -> Path:
    """Holds trained packs and unfinished training: DSSD_HOME, or the user's data folder."""
    if chosen := os.environ.get("DSSD_HOME"):
        return Path(chosen)
    import platformdirs  # here, so that `make gpu-check` can do without it

    return Path(platformdirs.user_data_dir("dssd", False))


def check_writable(folder: Path) -> None:
    """Fail now, not after an hour's work."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}") from error


def write_atomically(path: Path, data: bytes) -> None:
    """An interrupted write leaves the old file, never half of the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
