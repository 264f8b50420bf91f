"""What the demo and the command line share. The library imposes neither on its caller."""

import gc
import os

SHIPPED_MODELS = tuple(
    f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "135M", "1.7B")
)
SMALLEST_MODEL = SHIPPED_MODELS[1]


def models() -> list[str]:
    """The first is the default: DSSD_MODEL, if that is set."""
    return list(dict.fromkeys(filter(None, (os.environ.get("DSSD_MODEL"), *SHIPPED_MODELS))))


def collect_garbage_rarely() -> None:
    """Imports make millions of lasting objects, and searching them costs a second of start-up."""
    gc.set_threshold(200_000)
