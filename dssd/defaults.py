"""What the demo and the command line share. The library imposes neither on its caller."""

import gc
import os

SHIPPED_MODELS = tuple(
    f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "135M", "1.7B")
)
SMALLEST_MODEL, LARGEST_MODEL = SHIPPED_MODELS[1:]


def models(gpu: bool = False) -> list[str]:
    """The first is the default: DSSD_MODEL, if that is set."""
    first = os.environ.get("DSSD_MODEL"), LARGEST_MODEL if gpu else None
    return list(dict.fromkeys(filter(None, (*first, *SHIPPED_MODELS))))


def collect_garbage_rarely() -> None:
    """Imports make millions of lasting objects, and searching them costs a second of start-up."""
    gc.set_threshold(200_000)
