"""The models that the demo and the command line offer."""

import os

SHIPPED_MODELS = ("HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct")


def models() -> list[str]:
    """The first is the default: DSSD_MODEL, if that is set."""
    return list(dict.fromkeys(filter(None, (os.environ.get("DSSD_MODEL"), *SHIPPED_MODELS))))
