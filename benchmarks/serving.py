"""python -m benchmarks.serving PROMPTS sets `dssd serve` against Python, then under load."""

import statistics
import sys
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import openai

from dssd import Engine
from dssd.bench.run import choose_evenly
from dssd.serving import defaults
from dssd.text.prompt_file import read_prompts
from tests.browser import served

PROMPTS, TOKENS = 18, 128
CLIENTS, WAVES, SHORT = 40, 3, 16


def timed(texts: Iterable[str]) -> tuple[str, float, float]:
    """The text, the seconds to its first part, and those from there to its last."""
    start = time.perf_counter()
    parts = [(text, time.perf_counter()) for text in texts if text]
    return "".join(text for text, _ in parts), parts[0][1] - start, parts[-1][1] - parts[0][1]


def main(file: str) -> None:
    model = defaults.models()[0]
    with served("-m", model) as (address, server):
        engine, client = Engine.load(model), openai.OpenAI(base_url=address, api_key="none")

        def in_python(prompt: Any, tokens: int) -> Iterator[str]:
            rounds = engine.stream(prompt, max_new_tokens=tokens, ignore_eos=True)
            return (round_.said for round_ in rounds)

        def over_http(prompt: Any, tokens: int) -> Iterator[str]:
            with client.chat.completions.create(
                model=model,
                messages=[{"role": "user", "content": prompt}],
                max_tokens=tokens,
                temperature=0,
                stream=True,
                extra_body={"ignore_eos": True},
            ) as chunks:
                yield from (chunk.choices[0].delta.content or "" for chunk in chunks)

        shares, waits = list[float](), list[float]()
        for entry in choose_evenly(read_prompts(file), PROMPTS):
            for each in (in_python, over_http):  # so that both have the prompt cached
                timed(each(entry.prompt, 2))
            order = [in_python, over_http][:: -1 if len(shares) % 2 else 1]
            found = {each: timed(each(entry.prompt, TOKENS)) for each in order}
            own, theirs = found[in_python], found[over_http]
            assert own[0] == theirs[0]
            shares.append(own[2] / theirs[2])
            waits.append(1000 * (theirs[1] - own[1]))
        print(f"Median of Python's tokens/s: {statistics.median(shares):.0%}")
        print(f"Median added to the first token: {statistics.median(waits):.0f} ms")

        prompts = [f"Name a fact about the number {number}." for number in range(CLIENTS)]
        wanted = ["".join(in_python(prompt, SHORT)) for prompt in prompts]

        def is_right(number: int) -> bool:
            if number % 3 == 0:  # it asks for a long answer, and leaves at its first text
                return bool(next(filter(None, over_http(prompts[number], 4000))))
            return "".join(over_http(prompts[number], SHORT)) == wanted[number]

        with ThreadPoolExecutor(CLIENTS) as pool:
            for _ in range(WAVES):
                start, right = time.perf_counter(), sum(pool.map(is_right, range(CLIENTS)))
                seconds, size = time.perf_counter() - start, server.memory_info().rss / 1e6
                print(f"{right} of {CLIENTS} clients served in {seconds:.1f} s, {size:,.0f} MB")


if __name__ == "__main__":
    main(sys.argv[1])
