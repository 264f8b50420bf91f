"""The Detokenizer and copy index on ten times the input: python -m benchmarks.scaling PROMPTS."""

import sys
import time
from collections.abc import Callable

from dssd import Detokenizer, defaults
from dssd.drafters.copy import CopyDrafter
from dssd.model.checkpoint import Checkpoint
from dssd.sampling import Sampler
from dssd.text.prompt_file import read_prompts

SIZES, REPEATS = (800, 8000, 80_000), 7


def fastest(work: Callable[[list[int]], object], ids: list[int]) -> float:
    times = []
    for _ in range(REPEATS):
        start, result = time.perf_counter(), work(ids)
        times.append(time.perf_counter() - start)
        del result
    return min(times)


def main(file: str) -> None:
    tokenizer = Checkpoint(defaults.SMALLEST_MODEL).tokenizer
    text = tokenizer.encode(
        "\n".join(str(each.prompt) for each in read_prompts(file)), verbose=False
    )
    stray = tokenizer.encode("\x80")[-1:]

    def index(ids: list[int]) -> object:
        (drafter := CopyDrafter()).start(ids, Sampler())
        return drafter

    def spell(ids: list[int]) -> object:
        return Detokenizer[int](tokenizer).feed(ids, ids)

    for name, work, ids in (
        ("Detokenizer, text", spell, text),
        ("Detokenizer, stray bytes", spell, stray),
        ("Copy index, text", index, text),
        ("Copy index, one token", index, stray),
    ):
        small, middle, large = (fastest(work, (ids * (n // len(ids) + 1))[:n]) for n in SIZES)
        print(f"| {name} | {1e3 * middle:.0f} ms | {middle / small:.1f}x | {large / middle:.1f}x |")


if __name__ == "__main__":
    main(sys.argv[1])
