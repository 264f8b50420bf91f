"""Times the CUDA path on random weights in real models' shapes. It needs no network."""

import gc
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks.rounds import DRAFTERS, NODES, RECORD, Forced
from dssd import Engine
from dssd.decoding.round import first_round, next_round
from dssd.decoding.workspaces import Workspaces
from dssd.kernels.layout import chain
from dssd.model.runner import chunks
from dssd.sampling import Sampler
from dssd.training.train import train

SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
SETTINGS = (*SIZES, "num_attention_heads", "num_key_value_heads", "tie_word_embeddings")
SHAPES = {
    "SmolLM2-1.7B": (49152, 2048, 8192, 24, 32, 32, True),
    "SmolLM2-360M": (49152, 960, 2560, 32, 15, 5, True),
    "Llama-3.1-8B": (128256, 4096, 14336, 32, 32, 8, False),
}
CONTEXT, NEW_TOKENS, REPEATS, CAP_GIB = 500, 64, 15, 22

Row = tuple[str, str]  # what was measured, and the result


def save_random_model(folder: Path, shape: tuple[Any, ...], device: str) -> int:
    """Its words are w0, w1 and so on. Returns the bytes of weights that a step reads."""
    settings = dict(zip(SETTINGS, shape, strict=True))
    config = transformers.LlamaConfig(**settings, max_position_embeddings=8192, eos_token_id=None)
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="2GB")
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(config.vocab_size)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return int(
        2 * (model.num_parameters(exclude_embeddings=True) + shape[0] * shape[1] * shape[-1])
    )


def median_seconds(work: Callable[[], object], repeats: int = REPEATS) -> float:
    """Of work that waits for the device, after one call to warm up."""
    times = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def bandwidth(device: str) -> float:
    """Bytes a second that a large copy reads and writes."""
    source, target = torch.ones(2, 2**28 if device == "cuda" else 2**20, device=device)
    copies = 10
    seconds = median_seconds(lambda: [target.copy_(source) for _ in range(copies)][-1][0].item())
    return 2 * copies * source.nbytes / seconds


def transformers_step(folder: Path, device: str, ids: list[int], **options: str) -> float:
    """Seconds a token, from two lengths of answer, so that the prefill cancels."""
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    model, prompt = model.to(device), torch.tensor([ids], device=device)

    def seconds(tokens: int) -> float:
        settings = {"max_new_tokens": tokens, "attention_mask": torch.ones_like(prompt), **options}
        return median_seconds(lambda: model.generate(prompt, **settings).tolist(), 3)

    return (seconds(NEW_TOKENS) - seconds(2)) / (NEW_TOKENS - 2)


def _rounds(engine: Engine, ids: list[int], step: float, tau: float | None) -> Iterator[Row]:
    kernels, greedy, workspaces = (
        engine.model.kernels,
        Sampler(),
        Workspaces(engine.model, engine.pack, None, 2048),
    )
    with workspaces.lease(DRAFTERS, exit_layer=0) as (runner, drafters):
        for layout in chunks(ids):
            runner.read(layout)
        many = chain(ids[:NODES], len(ids))
        together = runner.verify(many).copy()
        alone = [runner.verify(many[row : row + 1])[0].copy() for row in range(NODES)]
        yield f"Logits of {NODES} rows, bitwise against 1", str(np.array_equal(together, alone))
        one = median_seconds(lambda: runner.pick(many[:1], ids, greedy))
        all_rows = median_seconds(lambda: runner.pick(many, ids, greedy))
        yield f"A pass with {NODES} rows against 1", f"{all_rows / one:.2f}x"

        planner, rows, gpu = Forced(engine, drafters), [], getattr(kernels, "gpu", None)
        text = [*ids, *first_round(runner, planner, greedy, ids).ids]

        def round_() -> None:
            outcome = next_round(runner, planner, greedy, text, room=NODES)
            text.extend(outcome.ids)
            rows.append(len(outcome.tree.nodes))

        before, seconds = gpu.round_trips if gpu else 0, median_seconds(round_)
    cost = f"{seconds / step:.2f}x, with {statistics.median(rows):.0f} rows"
    yield "A forced round with one head call, against a plain step", cost
    if gpu:
        yield "Host round trips in such a round", f"{(gpu.round_trips - before) / len(rows):.1f}"
    if tau:
        projected = f"{tau / seconds:.0f} tokens/s, {tau * step / seconds:.2f}x"
        yield f"Projected, not measured: real text at the recorded tau of {tau}", projected


def measure(
    folder: Path, weights: int, device: str, tau: float | None, peers: Mapping[str, Any]
) -> Iterator[Row]:
    pack, _ = train(folder, out=folder / "pack", tokens=2000, steps=4, device=device)
    engine = Engine.load(folder, pack=folder / "pack", device=device, max_context=2048)
    yield "Kernels", engine.model.kernels.name
    assert pack.phrases  # a prompt from its text gives every drafter something to say
    ids = np.resize(pack.phrases.ids[pack.phrases.roles > 0], CONTEXT).tolist()
    prompt = " ".join(f"w{token}" for token in ids)
    runs = [engine.generate(prompt, max_new_tokens=NEW_TOKENS, drafters=[]) for _ in range(3)]
    step = 1 / statistics.median(run.decode_tokens_per_s for run in runs)
    read = weights + (CONTEXT + NEW_TOKENS // 2) * engine.model.bytes_per_slot
    yield "A plain step", f"{1e3 * step:.2f} ms, {read / step / bandwidth(device):.0%} of bandwidth"
    drafted = engine.generate(prompt, max_new_tokens=NEW_TOKENS, prediction=runs[0].text)
    yield (
        "Ids against plain decoding",
        f"{drafted.ids == runs[0].ids}, tau {drafted.stats['tau']:.1f}",
    )
    yield from _rounds(engine, ids, step, tau)
    for name, options in peers.items():
        theirs = transformers_step(folder, device, ids, **options)
        yield f"Plain decoding against {name}", f"{theirs / step:.1f}x"


def dry_run() -> None:
    """All of it on a tiny shape, to find a fault before a GPU's time is spent on it."""
    with TemporaryDirectory() as folder:
        weights = save_random_model(Path(folder), (300, 64, 96, 2, 2, 1, True), "cpu")
        for row in measure(Path(folder), weights, "cpu", 3.0, {"transformers": {}}):
            print("| {} | {} |".format(*row))


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA GPU.")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    taus, total = json.loads(RECORD.read_bytes()), torch.cuda.mem_get_info()[1]
    peers = {"transformers": {}, "transformers, compiled": {"cache_implementation": "static"}}
    print(f"{torch.cuda.get_device_name()}: {bandwidth('cuda') / 1e9:,.0f} GB/s")
    for name, shape in SHAPES.items():
        largest = name not in taus
        if largest and total < CAP_GIB * 2**30:
            print(f"\n{name} is left out: this GPU has less than {CAP_GIB} GiB.")
            continue
        with TemporaryDirectory() as home:
            os.environ["DSSD_HOME"], folder = home, Path(home, "model")
            weights = save_random_model(folder, shape, "cuda")
            gc.collect()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            torch.cuda.set_per_process_memory_fraction(CAP_GIB * 2**30 / total if largest else 1.0)
            print(f"\n| {name} shape, {CONTEXT} tokens of context | |\n|---|---|")
            for row in measure(
                folder, weights, "cuda", taus.get(name), peers if "1.7B" in name else {}
            ):
                print("| {} | {} |".format(*row), flush=True)
            if largest:
                peak = torch.cuda.max_memory_reserved() / 2**30
                print(f"| Training and generating under a {CAP_GIB} GiB cap | {peak:.1f} GiB |")


if __name__ == "__main__":
    dry_run() if "--dry-run" in sys.argv else main()
