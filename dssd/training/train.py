"""From a model's name to a saved pack. Run again after a stop, it goes on where it was."""

import os
import random
import shutil
from collections.abc import Iterator, Sequence
from itertools import count, islice
from pathlib import Path
from tempfile import TemporaryFile

import torch
from safetensors.torch import load, save

from dssd.errors import InputError, check_number
from dssd.files import home, write_atomically
from dssd.kernels import choose_kernels
from dssd.kernels.protocol import Linear
from dssd.model.checkpoint import Checkpoint
from dssd.model.transformer import Model
from dssd.pack import Pack, describe, user_folder
from dssd.progress import Progress, silent
from dssd.training.calibrate import calibrate
from dssd.training.corpus import Text, read_corpus, write_corpus
from dssd.training.muon import Muon
from dssd.training.student import Batch, Student

EXIT_LAYER = 4
BATCH_TOKENS = 2048
RATE, DECAY, WARM_UP = 4e-3, 0.1, 20
SAVE_EVERY = 25  # steps
HOLD_OUT_EVERY = 25  # texts


def _batches(texts: Sequence[Text]) -> Iterator[list[Text]]:
    """Always the same endless series, so that a resumed run can skip to its place."""
    batch, size = [], 0
    for epoch in count():
        for text in random.Random(epoch).sample(texts, len(texts)):
            batch.append(text)
            size += len(text.ids)
            if size >= BATCH_TOKENS:
                yield batch
                batch, size = [], 0


def fit(
    student: Student, texts: Sequence[Text], steps: int, path: Path, progress: Progress
) -> None:
    """Train the student, keeping its state at `path`."""
    optimizer = Muon({name: part.weight for name, part in student.head.parts().items()}, DECAY)
    done = torch.tensor(0)
    state = optimizer.state() | {"done": done}
    if path.is_file():
        for name, saved in load(path.read_bytes()).items():
            state[name].copy_(saved)
    for step, batch in islice(enumerate(_batches(texts)), int(done), steps):
        progress("Training the head", step / steps)
        with torch.random.fork_rng(), torch.enable_grad():
            torch.manual_seed(step)
            student.loss(Batch(batch, student.device)).backward()
        optimizer.step(RATE * min((step + 1) / WARM_UP, 1, 1.5 * (1 - step / steps)))
        done += 1
        if done % SAVE_EVERY == 0 or done == steps:
            write_atomically(path, save(state))
    progress("Training the head", 1)


def train(
    model: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
    tokens: int = 300_000,
    steps: int = 1000,
    device: str = "auto",
    keep_corpus: bool = False,
    progress: Progress = silent,
) -> tuple[Pack, Path]:
    """Build a pack for a model. Returns it with its folder."""
    check_number("tokens", tokens, int, least=2000)
    check_number("steps", steps, int, least=1)
    kernels, checkpoint = choose_kernels(device), Checkpoint(model, progress)
    exit_layer = min(EXIT_LAYER, checkpoint.config.num_hidden_layers // 2)
    folder = Path(out).expanduser() if out is not None else user_folder(checkpoint)
    work = home() / "training" / f"{checkpoint.fingerprint}-layer{exit_layer}"
    for needed in (folder, work):  # fail now, not after an hour
        try:
            needed.mkdir(parents=True, exist_ok=True)
            TemporaryFile(dir=needed).close()
        except OSError as error:
            raise InputError(f"Cannot write to {needed}: {error.strerror}") from error

    if sum(len(text.ids) for text in read_corpus(work)) < tokens:
        write_corpus(Model(checkpoint, kernels, progress), exit_layer, tokens, work, progress)
    texts = read_corpus(work)
    size = sum(len(text.ids) for text in texts)
    held_out = texts[::HOLD_OUT_EVERY]
    del texts[::HOLD_OUT_EVERY]

    student = Student(checkpoint, exit_layer, texts, kernels.device)
    fit(student, texts, steps, work / f"head-{size}-{steps}.safetensors", progress)
    student.head = student.head.map(Linear.quantized)
    progress("Calibrating", 0)
    calibration, accuracy = calibrate(student, held_out)
    progress("Calibrating", 1)

    recipe = {"corpus_tokens": size, "steps": steps, "batch_tokens": BATCH_TOKENS, "rate": RATE}
    frequent = student.frequent.cpu()
    about = describe(checkpoint)
    pack = Pack(about, student.shape, student.head, frequent, calibration, recipe, accuracy)
    pack.save(folder)
    if not keep_corpus:
        del texts, held_out  # Windows cannot delete files that are still mapped
        shutil.rmtree(work)
    return pack, folder
