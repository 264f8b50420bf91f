"""Puts the demo on a Hugging Face Space."""

import re
import shutil
from importlib import metadata, resources
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import HfApi
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from dssd.errors import InputError, first_line
from dssd.files import check_writable

# Only these go up, so nothing else that lies in a checkout can.
CONTENTS = {
    "dssd": (
        "**/*.py",
        "bench/*.jsonl",
        "training/*.toml",
        "packs/**/*.safetensors",
        "packs/*/pack.json",
    ),
    "render": ("*.py", "templates/*.html"),
    "static": ("*.py", "*.css", "*.js", "*.json", "*.toml", "runs/*.json"),
}
ZERO_GPU = "zero-a10g"  # the Hub's name for it


def write_space(folder: Path) -> None:
    if folder.is_file() or any(folder.glob("*")):
        raise InputError(f"{folder} is in use. Name a new or empty folder.")
    check_writable(folder)
    root = Path(str(resources.files("dssd"))).parent
    files = [
        path for top, globs in CONTENTS.items() for g in globs for path in (root / top).glob(g)
    ]
    for path in (root / "app.py", *files):
        target = folder / path.relative_to(root)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target)
    for name, text in _texts(root).items():
        (folder / name).write_text(text, "utf-8")


def _texts(root: Path) -> dict[str, str]:
    """A checkout has them as files, and an installation as metadata."""
    if (root / "constraints.txt").is_file():
        return {
            name: (root / name).read_text("utf-8")
            for name in ("README.md", "requirements.txt", "LICENSE")
        }
    installed = metadata.distribution("dssd")
    needs = [f"{each}\n" for each in installed.requires or () if "extra ==" not in each]
    return {
        "README.md": installed.metadata["Description"],
        "requirements.txt": "".join(needs),
        "LICENSE": installed.read_text("licenses/LICENSE") or "",
    }


def check_name(space: str) -> None:
    try:
        validate_repo_id(space)
    except HFValidationError as error:
        raise InputError(first_line(error)) from error
    if not re.fullmatch("[^/]+/[^/]+", space):
        raise InputError(f"Name the Space as USER/SPACE, not {space!r}.")


def deploy(space: str, hardware: str | None, private: bool, update: bool) -> str:
    """Returns the Space's address."""
    api, hardware = HfApi(), ZERO_GPU if hardware == "zero" else hardware
    with TemporaryDirectory() as folder:
        write_space(Path(folder))
        try:
            if not update and api.repo_exists(space, repo_type="space"):
                raise InputError(f"{space} exists. Pass --update to write over its files.")
            address = api.create_repo(
                space,
                repo_type="space",
                space_sdk="gradio",
                space_hardware=hardware,  # type: ignore[arg-type]
                private=private,
                exist_ok=True,
            )
            api.upload_folder(
                repo_id=space,
                repo_type="space",
                folder_path=folder,
                delete_patterns=[f"{top}/*" for top in CONTENTS],
                commit_message=f"Deploy DSSD {metadata.version('dssd')}",
            )
        except InputError:
            raise
        except Exception as error:  # the Hub's client and its HTTP library each have their kinds
            raise InputError(
                f"Cannot deploy to {space}: {first_line(error)} It needs the network, and a token "
                "that may write, from `hf auth login`."
            ) from error
    return str(address)
