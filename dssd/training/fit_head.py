"""The head's training loop. Run again after a stop, it goes on where it was."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count, islice
from pathlib import Path

import torch
from safetensors.torch import load, save

from dssd.files import write_atomically
from dssd.progress import Progress
from dssd.training.budget import Budget
from dssd.training.corpus import Text
from dssd.training.muon import Muon
from dssd.training.trainable_head import Batch, TrainableHead

BATCH_TOKENS = 2048
RATE, DECAY, WARM_UP = 4e-3, 0.1, 20
DEPTHS = (1, 1, 2, 3)  # a step unrolls drafts to one of these
EXIT_SHARE = 0.4  # of steps that read an exit layer. The rest train layer 0, the usual choice.
SAVE_EVERY = 25  # steps


def _batches(texts: Sequence[Text]) -> Iterator[list[Text]]:
    """Always the same endless series, so that a resumed run can skip to its place."""
    filling: dict[tuple[int, ...], list[Text]] = defaultdict(list)
    for epoch in count():
        for text in random.Random(epoch).sample(texts, len(texts)):
            # Attention pads a batch's texts to the longest, so like goes with like.
            kind = (len(text.ids) // 192).bit_length(), *text.exits
            filling[kind].append(text)
            if sum(len(each.ids) for each in filling[kind]) >= BATCH_TOKENS:
                yield filling.pop(kind)


@contextmanager
def _rough_products() -> Iterator[None]:
    """Gradients need no more than bfloat16, which halves a step where the hardware has it."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def fit(
    trainable: TrainableHead,
    texts: Sequence[Text],
    budget: Budget,
    path: Path,
    progress: Progress,
    share: float,
) -> int:
    """Train at this `share` of the full rate, with the state at `path`. Returns the steps."""
    optimizer = Muon({name: part.weight for name, part in trainable.head.parts().items()}, DECAY)
    done, spent = torch.tensor(0), torch.tensor(0.0)
    state = optimizer.state() | {"done": done, "spent": spent}
    if path.is_file():
        for name, saved in load(path.read_bytes()).items():
            state[name].copy_(saved)
    budget.resume(float(spent))
    for step, chosen in islice(enumerate(_batches(texts)), int(done), None):
        used = budget.used(step)
        if step % SAVE_EVERY == 0 or used == 1:
            done.fill_(step)
            spent.fill_(budget.spent)
            write_atomically(path, save(state))
        progress("Training the head", used)
        if used == 1:
            break
        rng = random.Random(step)
        exits = [layer for layer in trainable.head.from_exits if layer in chosen[0].exits]
        exit_layer = rng.choice(exits or [0]) if rng.random() < EXIT_SHARE else 0
        with torch.random.fork_rng(), torch.enable_grad(), _rough_products():
            torch.manual_seed(step)
            trainable.loss(
                Batch(chosen, exit_layer, trainable.device), rng.choice(DEPTHS)
            ).backward()
        optimizer.step(share * RATE * min((step + 1) / WARM_UP, 1, 1.5 * (1 - used)))
    return int(done)
