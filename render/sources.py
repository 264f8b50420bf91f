"""What each source of tokens is called."""

from typing import NamedTuple

from dssd.records.generation import Generation


class Source(NamedTuple):
    label: str
    tooltip: str


def _head(exit_layer: int) -> Source:
    reads = f"reads the model after {exit_layer} layers"
    if not exit_layer:
        reads = "reads the last pass's state, and runs none of the model's layers"
    tooltip = f"The first choice of a small head that {reads}"
    return Source(f"Exit head (layer {exit_layer})", tooltip)


DRAFTERS = {
    "copy": "Copy from context",
    "head": "Exit head",
    "phrase": "Common phrases",
    "draft": "Draft model",
}
SOURCES = {
    "copy": Source(
        "Copied from context", "Found by n-gram lookup in the text so far or the prediction"
    ),
    "head": _head(4),
    "star": Source("Head top-4 candidate", "The exit head's second, third or fourth choice"),
    "phrase": Source("Common phrase", "Found in text that the model wrote when its pack was built"),
    "draft": Source("Draft model", "Proposed by a smaller model"),
    "grammar": Source("Forced by the schema", "The JSON schema left no other text here"),
    "model": Source("Full model", "A correction, or the extra token that ends a round"),
}


def describe(source: str, exit_layer: int | None = None) -> Source:
    if source == "head" and exit_layer is not None:
        return _head(exit_layer)
    return SOURCES.get(source) or Source(source, "Proposed by a drafter of your own")


def raced(run: Generation) -> list[str]:
    """The run's drafters that stand for a method, and so get a lane of their own in a race."""
    return [name for name in ("copy", "head", "draft") if name in run.possible_sources]
