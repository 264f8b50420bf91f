"""Downloads a model's files from the Hugging Face Hub."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import constants, list_repo_files, snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
)
from tqdm import tqdm

from dssd.errors import InputError
from dssd.progress import Progress, silent

SETTINGS = ["*.json", "*.jinja", "*.model", "*.txt"]
# A cache may hold only what some other program needed, such as the tokenizer.
SIGNS_OF_A_WHOLE_MODEL = ("config.json", "tokenizer_config.json", "generation_config.json")
NEEDED = [*SIGNS_OF_A_WHOLE_MODEL, "tokenizer.json", "chat_template.jinja", "adapter_config.json"]

# A user's "never", such as 10**9 seconds, overflows the HTTP library's wait for a connection.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 86_400)
constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, 86_400)


def fetch_settings(name: str) -> Path:
    """The folder with all of a model but its weights. If that is cached, no network is used."""
    with _asking_for(name):
        cached = None
        with suppress(LocalEntryNotFoundError):
            cached = Path(snapshot_download(name, allow_patterns=NEEDED, local_files_only=True))
            if all((cached / file).is_file() for file in SIGNS_OF_A_WHOLE_MODEL):
                return cached
        try:
            bar = _reporter(silent)
            return Path(snapshot_download(name, allow_patterns=SETTINGS, tqdm_class=bar))
        except LocalEntryNotFoundError:
            # With no Hub to ask, a model goes without the files that it can do without.
            return cached or Path(snapshot_download(name, allow_patterns=NEEDED, tqdm_class=bar))


def fetch_files(name: str, folder: Path, files: list[str], progress: Progress) -> None:
    """Add files to the folder of a model's settings, which is named for their revision."""
    with _asking_for(name):
        bar = _reporter(progress)
        snapshot_download(name, revision=folder.name, allow_patterns=files, tqdm_class=bar)


def cached_folder(name: str) -> Path | None:
    with _asking_for(name), suppress(LocalEntryNotFoundError):
        return Path(snapshot_download(name, allow_patterns=[], local_files_only=True))
    return None


def list_files(name: str) -> list[str]:
    with _asking_for(name):
        try:
            return list(list_repo_files(name))
        except HfHubHTTPError:
            raise
        except Exception as error:  # offline mode and the HTTP library each have their kinds
            raise LocalEntryNotFoundError(str(error)) from error


def fetch_gguf(name: str, files: list[str], progress: Progress) -> Path:
    """The first of these files. If all are cached, no network is used."""
    folder = cached_folder(name)
    if not (folder and all((folder / file).is_file() for file in files)):
        with _asking_for(name):
            folder = Path(
                snapshot_download(name, allow_patterns=files, tqdm_class=_reporter(progress))
            )
    return folder / files[0]


def fetch_pack(name: str, manifest: str) -> Path | None:
    """The folder of a repository that holds a pack. None if it holds something else."""
    if not ((folder := cached_folder(name)) and (folder / manifest).is_file()):
        with _asking_for(name):
            folder = Path(
                snapshot_download(name, allow_patterns=[manifest], tqdm_class=_reporter(silent))
            )
    if not (folder / manifest).is_file():
        return None
    if not any(folder.glob("head-*.safetensors")):
        fetch_files(name, folder, ["head-*.safetensors", "phrases-*.safetensors"], silent)
    return folder


def is_missing(name: str, folder: Path, file: str) -> bool:
    """Whether the cache's list of the model's files has one that is not downloaded."""
    try:
        snapshot_download(name, revision=folder.name, allow_patterns=[file], local_files_only=True)
    except LocalEntryNotFoundError:
        return True
    return False


@contextmanager
def _asking_for(name: str) -> Iterator[None]:
    try:
        yield
    except GatedRepoError as error:
        raise InputError(
            f"{name} is gated. Accept its terms on the Hub, then log in with `hf auth login`."
        ) from error
    except (RepositoryNotFoundError, HFValidationError) as error:
        raise InputError(
            f"{name!r} is no folder, and no model on the Hub. Check the spelling, or log in with "
            "`hf auth login` if it is private."
        ) from error
    except (LocalEntryNotFoundError, HfHubHTTPError) as error:
        answer = error if isinstance(error, HfHubHTTPError) else error.__cause__
        cause = "cannot be reached. Check the network, and that HF_HUB_OFFLINE is unset"
        if isinstance(answer, HfHubHTTPError):
            cause = f"answered {answer.response.status_code}. Check the spelling, or try later"
        lack = "is no folder and is not downloaded"
        if missing := re.search(r"are missing \((.*?)\)\.", str(error)):
            lack = f"is downloaded without {missing[1]}"
        raise InputError(f"{name!r} {lack}, and the Hub {cause}.") from error


def _reporter(progress: Progress) -> Any:
    class Reporter(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **{**kwargs, "file": io.StringIO(), "disable": False})

        def display(self, *args: Any, **kwargs: Any) -> None:
            if self.unit == "B" and self.n and self.total:
                progress(f"Downloading {self.total / 1e6:,.0f} MB", min(1, self.n / self.total))

    return Reporter
