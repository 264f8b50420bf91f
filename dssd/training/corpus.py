"""The model writes its own training text, many texts at a time, in shards that survive a stop.

The states that the head learns from are kept as the text is written: reading it again would take
as long as writing it.
"""

import random
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from itertools import count
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save

from dssd.files import write_atomically
from dssd.kernels.layout import in_place
from dssd.kernels.protocol import Activations, Floats, Ops
from dssd.model.transformer import Model, forward
from dssd.progress import Progress
from dssd.sampling import Sampler
from dssd.text.prompt import PromptEncoder
from dssd.training.briefs import Brief, draw_brief

BATCH = 48
SHARD_TOKENS = 8192
LONGEST_TEXT = 512
LONGEST_ANSWER = 176
GIVEN, REQUEST, ANSWER = range(3)  # a token is from a template or brief, or part of either turn


@dataclass(frozen=True)
class Text:
    ids: torch.Tensor  # [tokens]
    roles: torch.Tensor  # [tokens]
    exit: torch.Tensor  # [tokens, hidden], float16 of unit size: the state at the exit layer
    final: torch.Tensor  # the same, after the last layer


class Author:
    """Decides each token of one text. It yields (token, role) and is sent the next logits."""

    def __init__(self, model: Model, slots: int) -> None:
        self._longest_opening = slots // 2
        self._tokenizer = tokenizer = model.checkpoint.tokenizer
        self._ends = model.checkpoint.end_ids
        self._before, self._after = "", None
        if tokenizer.chat_template:
            turn = PromptEncoder(tokenizer).render([{"role": "user", "content": "\0"}], {})
            self._before, self._after = turn.split("\0")

    def write(self, rng: random.Random) -> Generator[tuple[int, int], Floats, None]:
        brief, ids = draw_brief(rng), list[int]()
        sampler = Sampler(temperature=0.9, top_k=60, seed=rng.getrandbits(63))
        logits = np.empty(0, np.float32)

        def emit(tokens: list[int], role: int) -> Generator[tuple[int, int], Floats, None]:
            nonlocal logits
            for token in tokens:
                ids.append(token)
                logits = yield token, role

        chat = self._after is not None
        opening = self._tokenizer.encode(self._before + brief.opening, add_special_tokens=not chat)
        yield from emit(opening[: self._longest_opening] or [0], GIVEN)
        if chat:
            for length in range(brief.most):
                if length < brief.least:
                    logits[list(self._ends)] = -np.inf
                if (token := sampler.pick(logits, ids)) in self._ends:
                    break
                yield from emit([token], REQUEST)
                if self._is_complete(brief, length, token):
                    break
            closing = f"{brief.closing}{self._after}"
            yield from emit(self._tokenizer.encode(closing, add_special_tokens=False), GIVEN)

        # Mostly near greedy, as in use, but warm enough not to spend the corpus on loops.
        sampler = replace(sampler, temperature=rng.choice([0.2, 0.5, 0.7]))
        for _ in range(LONGEST_ANSWER):
            token = sampler.pick(logits, ids)
            yield from emit([token], ANSWER)
            if token in self._ends:
                break

    def _is_complete(self, brief: Brief, length: int, token: int) -> bool:
        """End a request at the end of a sentence, before its limit would cut one."""
        late = length > max(brief.least, 0.75 * brief.most)
        return late and self._tokenizer.decode([token]).endswith((".", "?", "\n"))


def _write_texts(
    model: Model, exit_layer: int, seed: str, on_step: Callable[[int], None]
) -> Iterator[Text]:
    """Finished texts, without end. Each row of a pass is the next token of another text."""
    slots = min(LONGEST_TEXT, model.checkpoint.config.max_position_embeddings)
    batch = max(1, min(BATCH, model.kernels.free_memory() // 2 // (slots * model.bytes_per_slot)))
    cache = model.kernels.cache(model.attention, model.depth, slots, batch)

    def compute(ops: Ops) -> list[Activations]:
        states = forward(ops, model.embedding, model.layers, cache, (exit_layer, model.depth))
        return [*states, ops.linear(states[-1], model.output)]

    program, author = model.kernels.compile(compute, batch), Author(model, slots)
    scripts = (author.write(random.Random(f"{seed} {number}")) for number in count())
    writers = [next(scripts) for _ in range(batch)]
    written = [[next(writer)] for writer in writers]
    states = torch.empty(2, batch, slots, model.hidden, dtype=torch.float16)
    lanes = np.arange(batch)
    while True:
        positions = np.array([len(text) - 1 for text in written])
        *taps, logits = program(in_place([text[-1][0] for text in written], positions, lanes))
        unit = torch.nn.functional.rms_norm(torch.from_numpy(np.stack(taps)), (model.hidden,))
        states[:, lanes, positions] = unit.half()
        on_step(batch)
        for lane, text in enumerate(written):
            with suppress(StopIteration):
                if len(text) < slots:
                    text.append(writers[lane].send(logits[lane]))
                    continue
            ids, roles = torch.tensor(text).T
            yield Text(ids, roles, *states[:, lane, : len(text)].clone())
            writers[lane] = next(scripts)
            written[lane] = [next(writers[lane])]


def read_corpus(folder: Path) -> list[Text]:
    texts = []
    for path in sorted(folder.glob("shard-*.safetensors")):
        shard = load_file(path)
        lengths = shard["lengths"].tolist()
        columns = (shard[field.name].split(lengths) for field in fields(Text))
        texts += [Text(*parts) for parts in zip(*columns, strict=True)]
    return texts


def write_corpus(
    model: Model, exit_layer: int, tokens: int, folder: Path, progress: Progress
) -> None:
    """Add shards to the folder until they hold `tokens`."""
    saved = written = sum(len(text.ids) for text in read_corpus(folder))

    def on_step(rows: int) -> None:
        nonlocal written
        written += rows
        progress("Writing the corpus", min(written / tokens, 0.99))

    texts = _write_texts(model, exit_layer, f"from {saved}", on_step)
    while saved < tokens:
        shard, size = [], 0
        while size < min(SHARD_TOKENS, tokens - saved):
            shard.append(next(texts))
            size += len(shard[-1].ids)
        tensors = {
            f.name: torch.cat([getattr(text, f.name) for text in shard]) for f in fields(Text)
        }
        tensors["lengths"] = torch.tensor([len(text.ids) for text in shard])
        write_atomically(folder / f"shard-{saved:010}.safetensors", save(tensors))
        saved += size
    progress("Writing the corpus", 1)
