"""Downloads a model's files from the Hugging Face Hub."""

import io
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError
from tqdm import tqdm

from dssd.progress import Progress


def fetch(name: str, patterns: list[str], needed: Sequence[str], progress: Progress) -> Path:
    """The folder with the files that match. If the needed ones are cached, it uses no network."""
    with suppress(LocalEntryNotFoundError):
        cached = Path(snapshot_download(name, allow_patterns=patterns, local_files_only=True))
        if all((cached / file).is_file() for file in needed):
            return cached

    class Reporter(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **{**kwargs, "file": io.StringIO(), "disable": False})

        def display(self, *args: Any, **kwargs: Any) -> None:
            if self.unit == "B" and self.n and self.total:
                progress(f"Downloading {self.total / 1e6:,.0f} MB", min(1, self.n / self.total))

    return Path(snapshot_download(name, allow_patterns=patterns, tqdm_class=Reporter))
