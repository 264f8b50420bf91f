"""The Detokenizer and copy index on ten times the input: python -m benchmarks.scaling PROMPTS."""

import sys
import time
from collections.abc import Callable

from dssd import Detokenizer
from dssd.drafters.copy import CopyDrafter
from dssd.model.checkpoint import Checkpoint
from dssd.pack import shipped
from dssd.sampling import Sampler
from dssd.text.prompt_file import read_prompts

SIZES, REPEATS = (8000, 80_000), 7


def fastest(work: Callable[[list[int]], object], ids: list[int], parts: int) -> float:
    """The seconds for one part, on average, so that both sizes meet the same text."""
    size, times = len(ids) // parts, []
    for _ in range(REPEATS):
        start = time.perf_counter()
        results = [work(ids[at : at + size]) for at in range(0, len(ids), size)]
        times.append(time.perf_counter() - start)
        del results
    return min(times) / parts


def main(file: str) -> None:
    tokenizer = Checkpoint(shipped.SMALLEST_MODEL).tokenizer
    text = tokenizer.encode(
        "\n".join(str(each.prompt) for each in read_prompts(file)), verbose=False
    )
    stray = tokenizer.encode("\x80")[-1:]

    def index(ids: list[int]) -> object:
        (drafter := CopyDrafter()).start(ids, Sampler())
        return drafter

    def label(ids: list[int]) -> object:
        return Detokenizer[int](tokenizer).feed(ids, ids)

    for name, work, ids in (
        ("Detokenizer, text", label, text),
        ("Detokenizer, stray bytes", label, stray),
        ("Copy index, text", index, text),
        ("Copy index, one token", index, stray),
    ):
        texts = [(ids * (size // len(ids) + 1))[:size] for size in SIZES]
        ratios = (f"{fastest(work, each, 1) / fastest(work, each, 10):.1f}x" for each in texts)
        print(f"| {name} | {' | '.join(ratios)} |")


if __name__ == "__main__":
    main(sys.argv[1])
