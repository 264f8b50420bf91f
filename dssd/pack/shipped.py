"""The models whose packs come with DSSD."""

SHIPPED_MODELS = tuple(
    f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "135M", "1.7B")
)
SMALLEST_MODEL, LARGEST_MODEL = SHIPPED_MODELS[1:]
