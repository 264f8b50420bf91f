"""From a model's name to a saved pack. Run again after a stop, it goes on where it was.

A token's states take thousands of bytes, so a large corpus is written and learnt in stages. Each
starts from the last one's pack, leaves a better one, and drops its states.
"""

import math
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from dssd.decoding.model_files import Location, check_memory
from dssd.drafters.draft_model import check_tokenizers
from dssd.errors import InputError, check_number
from dssd.files import check_writable, digest, home
from dssd.kernels import choose_kernels, enough_gpu_memory
from dssd.model.checkpoint import Checkpoint
from dssd.model.loading import load_model
from dssd.model.tokenizer import same_words
from dssd.pack.finding import own_pack, user_folder
from dssd.pack.stored import MANIFEST, Pack
from dssd.progress import Progress, silent
from dssd.text.messages import with_system
from dssd.text.prompt import PromptEncoder
from dssd.text.prompt_file import Entry, read_prompts
from dssd.training.budget import Budget
from dssd.training.corpus import SHARD_TOKENS
from dssd.training.corpus_sampler import Prompting
from dssd.training.fit_head import BATCH_TOKENS
from dssd.training.stage import Stage, Start, stored_layers

TOKENS, STEPS = 300_000, 1000  # without a time budget
CORPUS_SHARE, HEAD_SHARE = 0.5, 0.36  # of a time budget. Loading and calibrating take the rest.
STAGE_TOKENS, STAGE_MINUTES = 400_000, 55  # the most for one stage
EPOCHS = 3  # over each stage's text, if that is more than STEPS in all


@enough_gpu_memory("train a pack for this model")
def train(
    model: Location,
    *,
    out: Location | None = None,
    minutes: float | None = None,
    tokens: int | None = None,
    steps: int | None = None,
    prompts: Location | None = None,
    system: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    draft_model: Location | None = None,
    start_from: Location | None = None,
    device: str = "auto",
    keep_corpus: bool = False,
    progress: Progress = silent,
) -> tuple[Pack, Path]:
    """Build a pack for a model. Returns it with its folder."""
    stages, writing, learning = _budgets(minutes, tokens, steps, staged=not keep_corpus)
    entries = read_prompts(prompts) if prompts is not None else []
    if system is not None and not entries:
        raise InputError("--system is for the prompts of --prompts, and none are given.")
    kernels, checkpoint = choose_kernels(device), Checkpoint(model, progress)
    if not checkpoint.family:  # it gets no head, so the corpus may take that time too
        writing = Budget(writing.amount, writing.seconds + learning.seconds)
    prompting = _encode(checkpoint, entries, system, chat_template_kwargs or {})
    small = Checkpoint(draft_model, progress) if draft_model is not None else None
    if small:
        check_tokenizers(checkpoint, small)
    drafting = small.weight_bytes * 3 // 4 if small else 0  # int8, but for its embedding
    check_memory(checkpoint, checkpoint.weight_bytes + drafting, kernels.memory().free)
    source = Checkpoint(start_from, progress) if start_from is not None else None
    start = Start(_starting_pack(checkpoint, source), source) if source else None

    # Text that derives from a user's prompts never mixes with any other corpus.
    hashes = sorted({entry.hash for entry in entries})
    framing = [repr((system, chat_template_kwargs))] if system or chat_template_kwargs else []
    name = "-".join([checkpoint.fingerprint, *[digest(*hashes, *framing)] * bool(hashes + framing)])
    plan = digest(stages, writing, learning, source and source.fingerprint)
    names = name, *(f"{name}-{plan}-{number}" for number in range(1, stages))
    works = [home() / "training" / each for each in names]
    folder = Path(out).expanduser() if out is not None else user_folder(checkpoint)
    with _alone(checkpoint, folder):
        # A later stage's folder holds the pack that it starts from.
        first = max((n for n, work in enumerate(works) if (work / MANIFEST).is_file()), default=0)
        if first:
            start = Start(Pack.load(works[first]), checkpoint)
        check_writable(folder, 1000 * checkpoint.config.hidden_size)
        check_writable(works[first], _corpus_bytes(checkpoint, min(writing.amount, SHARD_TOKENS)))
        loaded = load_model(checkpoint, kernels, progress)
        draft = load_model(small, kernels, progress, quantized=True) if small else None
        stage = Stage(loaded, draft, prompting, writing, learning)
        hashes = sorted({*hashes, *(start.pack.user_prompts if start else ())})
        private = bool(hashes or (start and start.pack.private))
        for number in range(first, stages):
            pack = stage.run(start, works[number], _numbered(progress, number, stages))
            recipe = {**pack.recipe, "started_from": source and source.label}
            pack = replace(pack, recipe=recipe, user_prompts=tuple(hashes), private=private)
            if number + 1 == stages or _holds_nothing_else(folder, start):
                pack.save(folder)
            if number + 1 < stages:
                pack.save(works[number + 1])
            for work in () if keep_corpus else filter(Path.exists, works[: number + 1]):
                shutil.rmtree(work)
            start = Start(pack, checkpoint)
    return pack, folder


def _numbered(progress: Progress, number: int, stages: int) -> Progress:
    ending = f" (stage {number + 1} of {stages})" * (stages > 1)
    return lambda doing, done: progress(doing + ending, done)


def _holds_nothing_else(folder: Path, start: Start | None) -> bool:
    """An early stage's pack replaces only the one that it improves on."""
    with suppress(InputError):
        held = Pack.load(folder)
        return start is not None and (held.recipe, held.exits) == (
            start.pack.recipe,
            start.pack.exits,
        )
    return not (folder / MANIFEST).exists()


@contextmanager
def _alone(checkpoint: Checkpoint, folder: Path) -> Iterator[None]:
    """Two runs for one model would share their work files, and two for one folder their pack."""
    locks, target = home() / "locks", digest(folder.resolve())
    check_writable(locks)
    with ExitStack() as stack:
        for key, what in ((checkpoint.fingerprint, checkpoint.name), (target, folder)):
            try:
                stack.enter_context(FileLock(locks / f"{key}.lock", blocking=False))
            except Timeout:
                raise InputError(f"Another `dssd train` is running for {what}.") from None
        yield


def _corpus_bytes(checkpoint: Checkpoint, tokens: float) -> int:
    """Two bytes for each value of a token's states."""
    config = checkpoint.config
    return int(tokens * 2 * config.hidden_size * (len(stored_layers(config.num_hidden_layers)) + 1))


def _budgets(
    minutes: float | None, tokens: int | None, steps: int | None, staged: bool
) -> tuple[int, Budget, Budget]:
    """The number of stages, and what each may spend on its corpus and on its head."""
    needed = []
    if tokens is not None:
        check_number("tokens", tokens, int, least=2000)
        needed.append(tokens / STAGE_TOKENS)
    if steps is not None:
        check_number("steps", steps, int, least=1)
    if minutes is not None:
        check_number("minutes", minutes, float, least=0.01)
        needed.append(minutes / STAGE_MINUTES)
    stages = math.ceil(min(needed, default=1)) if staged else 1
    if minutes is None:
        tokens = tokens or TOKENS
        steps = steps or max(STEPS, EPOCHS * tokens // BATCH_TOKENS)
    seconds = 60 * (minutes or math.inf) / stages
    return (
        stages,
        Budget((tokens or math.inf) / stages, seconds * CORPUS_SHARE),
        Budget((steps or math.inf) / stages, seconds * HEAD_SHARE),
    )


def _encode(
    checkpoint: Checkpoint, entries: Sequence[Entry], system: str | None, options: Mapping[str, Any]
) -> Prompting:
    encoder, encoded = PromptEncoder(checkpoint.tokenizer), []
    for entry in entries:
        try:
            encoded.append(encoder.encode(with_system(entry.prompt, system), options))
        except InputError as error:
            raise InputError(f"{entry.place}: {error}") from error
    return Prompting([ids for ids in encoded if ids], options)


def _starting_pack(checkpoint: Checkpoint, source: Checkpoint) -> Pack:
    if not same_words(source.tokenizer, checkpoint.tokenizer):
        raise InputError(f"Cannot start from {source.name}: its tokenizer differs.")
    if (pack := own_pack(source)) is None:
        raise InputError(f"Cannot start from {source.name}: it has no pack.")
    return pack
