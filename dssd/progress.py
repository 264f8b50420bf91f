"""How long work reports on itself."""

from collections.abc import Callable

Progress = Callable[[str, float], None]  # what is being done, and the fraction of it that is done


def silent(stage: str, fraction: float) -> None:
    """The `Progress` for when nobody is watching."""
