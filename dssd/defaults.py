"""What the demo and the command line share. The library imposes neither on its caller."""

import gc
import os

SHIPPED_MODELS = ("HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct")


def models() -> list[str]:
    """The first is the default: DSSD_MODEL, if that is set."""
    return list(dict.fromkeys(filter(None, (os.environ.get("DSSD_MODEL"), *SHIPPED_MODELS))))


def collect_garbage_rarely() -> None:
    """Imports make millions of lasting objects, and searching them costs a second of start-up."""
    gc.set_threshold(200_000)
