"""A model's files, in a local folder or in the Hub's cache. Errors name the file at fault."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dssd.errors import InputError, first_line
from dssd.model import hub
from dssd.progress import Progress


class Folder:
    def __init__(self, name: str | os.PathLike[str], progress: Progress) -> None:
        self.name, self._progress = os.fspath(name), progress
        with self.reading():
            self.path = Path(self.name).expanduser()
            self.local = self.path.is_dir()
            if not self.local:
                self.path = hub.fetch_settings(self.name)

    def __contains__(self, file: str) -> bool:
        return (self.path / file).is_file()

    def fetch(self, *files: str) -> None:
        """Download those that are not here, if the Hub has them."""
        if not (self.local or all(file in self for file in files)):
            with self.reading():
                hub.fetch_files(self.name, self.path, list(files), self._progress)

    def is_known_to_lack(self, file: str) -> bool:
        """Whether the model has a file that is not downloaded. This needs no network."""
        return not self.local and hub.is_missing(self.name, self.path, file)

    def json(self, file: str) -> dict[str, Any]:
        """Empty, if there is no such file."""
        with self.reading(file):
            content = json.loads((self.path / file).read_bytes()) if file in self else {}
            if not isinstance(content, dict):
                raise ValueError("It must hold a JSON object.")
        return content

    @contextmanager
    def reading(self, file: str | None = None) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # each library has its own kinds, and tokenizers has none
            what = f"read {file} of" if file else "load the model"
            raise InputError(f"Cannot {what} {self.name!r}. {first_line(error)}") from error
