"""What a quantised file costs in accuracy, memory and time to load.

python -m benchmarks.quantised PROMPTS FILE.gguf ...
"""

import math
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import psutil
import torch
import torch.nn.functional as F

from dssd import Engine
from dssd.kernels import choose_kernels
from dssd.kernels.layout import chain
from dssd.model.checkpoint import Checkpoint
from dssd.model.runner import MAX_TREE, Runner
from dssd.model.transformer import Model
from dssd.serving import defaults
from dssd.text.prompt_file import read_prompts

TEXTS, TOKENS, REPEATS = 8, 512, 3


def perplexity(file: str, kernels: str, texts: Sequence[str]) -> float:
    checkpoint = Checkpoint(file)
    runner, losses = Runner(Model(checkpoint, choose_kernels("cpu", kernels)), TOKENS), []
    for text in texts:
        ids = checkpoint.tokenizer.encode(text)[: TOKENS + 1]
        for at in range(0, len(ids) - 1, MAX_TREE):
            part = ids[at : at + MAX_TREE + 1]
            logits = torch.tensor(runner.verify(chain(part[:-1], at)))
            losses += F.cross_entropy(logits, torch.tensor(part[1:]), reduction="none").tolist()
    return math.exp(statistics.fmean(losses))


def resident_bytes(file: str) -> float:
    """What reading the weights adds to a process, with whatever its temporaries leave behind."""
    checkpoint, kernels = Checkpoint(file), choose_kernels("cpu", "auto")
    before = psutil.Process().memory_info().rss
    _held = Model(checkpoint, kernels)
    return float(psutil.Process().memory_info().rss - before)


def load_seconds(model: str) -> float:
    start = time.perf_counter()
    Engine.load(model, device="cpu")
    return time.perf_counter() - start


def in_new_process(measure: Callable[[str], float], model: str) -> float:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(measure, model).result()


def main(prompts: str, *files: str) -> None:
    texts = sorted((str(entry.prompt) for entry in read_prompts(prompts)), key=len)[-TEXTS:]
    models = defaults.models()[0], *files
    turns = [[in_new_process(load_seconds, model) for model in models] for _ in range(REPEATS)]
    source, *loads = map(statistics.median, zip(*turns, strict=True))
    print(f"{models[0]} loads in {source:.1f} s.\n")
    print("| File | Perplexity | In float32 | Memory over the file's size | Loading |")
    print("|---" * 5 + "|")
    for file, seconds in zip(files, loads, strict=True):
        tuned, exact = (perplexity(file, kernels, texts) for kernels in ("auto", "reference"))
        memory = in_new_process(resident_bytes, file) / Path(file).stat().st_size
        print(
            f"| {Path(file).stem} | {tuned:.2f} | {exact:.2f} | {memory:.2f}x | {seconds:.1f} s |"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
