"""The page's CSS, JavaScript and examples."""

import tomllib
from importlib import resources


def read(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text(encoding="utf-8")


def names(suffix: str) -> list[str]:
    files = resources.files(__name__).iterdir()
    return sorted(file.name for file in files if file.name.endswith(suffix))


def styles() -> str:
    return "".join(map(read, names(".css")))


def examples() -> dict[str, dict[str, str]]:
    return tomllib.loads(read("examples.toml"))


def openings() -> dict[str, dict[str, str]]:
    return {name: {"prompt": text} for name, text in tomllib.loads(read("openings.toml")).items()}
