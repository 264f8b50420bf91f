"""`dssd deploy`: puts the demo on a Hugging Face Space."""

import argparse
import re
from importlib import metadata, resources
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id

from dssd import __version__
from dssd.errors import InputError, first_line
from dssd.files import check_writable, write_atomically
from render.views import site_html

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
ZERO_GPU_PYTHON = "3.12.12"  # the newest that it offers
STATIC = "static"  # stands for the hardware of a Space that has none
STATIC_CARD = """---
title: DSSD
short_description: Speculative decoding, with the text of plain decoding
license: apache-2.0
sdk: static
---

Recorded runs of DSSD, with a tour of how speculative decoding works. No model runs here.
"""
PLAN_NEEDED = (
    "the Hub wants payment (402). A free member may host two ZeroGPU Spaces. More of them, or "
    "any other hardware, needs a PRO plan, or Team or Enterprise for an organisation. "
    "--static is free."
)


def write_space(folder: Path, hardware: str) -> None:
    if folder.is_file() or any(folder.glob("*")):
        raise InputError(f"{folder} is in use. Name a new or empty folder.")
    check_writable(folder)
    root = Path(str(resources.files("dssd"))).parent
    if hardware == STATIC:
        site = {"index.html": site_html(), "README.md": STATIC_CARD}
        for name, text in (site | {"LICENSE": _texts(root)["LICENSE"]}).items():
            write_atomically(folder / name, text.encode())
        return
    files = [
        path for top, globs in CONTENTS.items() for g in globs for path in (root / top).glob(g)
    ]
    for path in (root / "app.py", *files):
        write_atomically(folder / path.relative_to(root), path.read_bytes())
    texts = _texts(root)
    if hardware.startswith("zero"):
        line = f'python_version: "{ZERO_GPU_PYTHON}"'
        texts["README.md"] = re.sub("(?m)^python_version: .*", line, texts["README.md"], count=1)
    for name, text in texts.items():
        write_atomically(folder / name, text.encode())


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


def deploy(space: str, hardware: str, private: bool, update: bool) -> str:
    """Returns the Space's address."""
    api, hardware = HfApi(), ZERO_GPU if hardware == "zero" else hardware
    try:
        if not api.repo_exists(space, repo_type="space"):
            api.create_repo(
                space,
                repo_type="space",
                space_sdk="static" if hardware == STATIC else "gradio",
                space_hardware=None if hardware == STATIC else hardware,  # type: ignore[arg-type]
                private=private,
            )
        elif update:
            if hardware != STATIC:
                runtime = api.get_space_runtime(space)  # a Space that sleeps has only the request
                hardware = runtime.requested_hardware or runtime.hardware or ""
        else:
            raise InputError(f"{space} exists. Pass --update to write over its files.")
        with TemporaryDirectory() as folder:
            write_space(Path(folder), hardware)
            api.upload_folder(
                repo_id=space,
                repo_type="space",
                folder_path=folder,
                delete_patterns=[f"{top}/*" for top in CONTENTS],
                commit_message=f"Deploy DSSD {__version__}",
            )
    except InputError:
        raise
    except Exception as error:  # the Hub's client and its HTTP library each have their kinds
        if isinstance(error, HfHubHTTPError) and error.response.status_code == 402:
            raise InputError(f"Cannot deploy to {space}: {PLAN_NEEDED}") from error
        raise InputError(
            f"Cannot deploy to {space}: {first_line(error)} It needs the network, and a token "
            "that may write, from `hf auth login`."
        ) from error
    return f"{api.endpoint}/spaces/{space}"


def run(args: argparse.Namespace) -> None:

    check_name(args.space)
    if args.dry_run:
        write_space(args.dry_run, args.hardware)
        print(f"Wrote the files of {args.space} to {args.dry_run}")
    else:
        print(f"Deployed to {deploy(args.space, args.hardware, args.private, args.update)}")
