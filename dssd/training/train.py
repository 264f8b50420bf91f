"""From a model's name to a saved pack. Run again after a stop, it goes on where it was."""

import hashlib
import math
import random
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from dssd.decoding.model_files import Location, ModelFiles, check_memory
from dssd.decoding.workspaces import Workspaces
from dssd.drafters.draft_model import check_tokenizers
from dssd.errors import InputError, check_number
from dssd.files import check_writable, home
from dssd.kernels import choose_kernels, enough_gpu_memory
from dssd.kernels.protocol import Linear
from dssd.model.checkpoint import Checkpoint
from dssd.model.tokenizer import same_words, vocabulary_hash
from dssd.model.transformer import Model
from dssd.pack.finding import describe, mismatch, own_pack, shipped_packs, user_folder
from dssd.pack.phrases import Phrases
from dssd.pack.stored import Pack
from dssd.progress import Progress, silent
from dssd.text.messages import with_system
from dssd.text.prompt import PromptEncoder
from dssd.text.prompt_file import Entry, read_prompts
from dssd.training.budget import Budget
from dssd.training.calibrate import calibrate
from dssd.training.corpus import SHARD_TOKENS, Text, read_corpus, write_corpus
from dssd.training.corpus_sampler import Prompting
from dssd.training.fit_head import fit
from dssd.training.fit_scorer import Case, collect_cases, fit_scorer
from dssd.training.trainable_head import TrainableHead
from dssd.training.warm_start import copy_head, translate

EXIT_LAYERS = (2, 4, 8)  # beside layer 0
TOKENS, STEPS = 300_000, 1000  # without a time budget
CORPUS_SHARE, HEAD_SHARE = 0.5, 0.36  # of a time budget. Loading and calibrating take the rest.
HELD_OUT_TOKENS = 8000  # if that is between one text in 25 and one in 8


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
    writing, learning = _budgets(minutes, tokens, steps)
    entries = read_prompts(prompts) if prompts is not None else []
    if system is not None and not entries:
        raise InputError("--system is for the prompts of --prompts, and none are given.")
    kernels, checkpoint = choose_kernels(device), Checkpoint(model, progress)
    prompting = _encode(checkpoint, entries, system, chat_template_kwargs or {})
    small = Checkpoint(draft_model, progress) if draft_model is not None else None
    if small:
        check_tokenizers(checkpoint, small)
    drafting = small.weight_bytes * 3 // 4 if small else 0  # int8, but for its embedding
    check_memory(checkpoint, checkpoint.weight_bytes + drafting, kernels.memory().free)
    source = Checkpoint(start_from, progress) if start_from is not None else None
    source_pack = _starting_pack(checkpoint, source) if source else None

    # Text that derives from a user's prompts never mixes with any other corpus.
    hashes = sorted({entry.hash for entry in entries})
    framing = [repr((system, chat_template_kwargs))] if system or chat_template_kwargs else []
    work = home() / "training" / "-".join([checkpoint.fingerprint, *_digest(hashes + framing)])
    folder = Path(out).expanduser() if out is not None else user_folder(checkpoint)
    with _alone(checkpoint, folder):
        check_writable(folder, 1000 * checkpoint.config.hidden_size)
        check_writable(work, _corpus_bytes(checkpoint, min(writing.amount, SHARD_TOKENS)))
        loaded = Model(checkpoint, kernels, progress)
        layers = sorted({min(layer, loaded.depth // 2) for layer in EXIT_LAYERS} - {0})
        write_corpus(loaded, layers, prompting, writing, work, progress)
        texts = read_corpus(work)
        size = sum(len(text.ids) for text in texts)
        every = min(max(size // HELD_OUT_TOKENS, 8), 25)
        held_out = texts[::every]
        del texts[::every]

        trainable = TrainableHead(checkpoint, texts, kernels.device)
        if source and source_pack:
            if source_pack.shape != trainable.shape:
                raise InputError(
                    f"The head of {source.name} has another width than this model's needs."
                )
            head = source_pack.head
            if mismatch(source_pack, checkpoint):
                head = translate(head, Model(source, kernels), trainable, texts[::-1], progress)
            copy_head(trainable, head)
            hashes = sorted({*hashes, *source_pack.user_prompts})
        state = "-".join(_digest([str(size), str(learning), source.fingerprint if source else ""]))
        done = fit(trainable, texts, learning, work / f"head-{state}.safetensors", progress)

        recipe = {"corpus_tokens": size, "steps": done, "started_from": source and source.label}
        draft = Model(small, kernels, progress, quantized=True) if small else None
        pack = assemble(loaded, draft, trainable, texts, held_out, progress)
        pack = replace(
            pack, recipe={**recipe, **pack.recipe}, user_prompts=tuple(hashes), private=bool(hashes)
        )
        pack.save(folder)
        if not keep_corpus:
            del texts, held_out  # Windows cannot delete files that are still mapped
            shutil.rmtree(work)
    return pack, folder


@contextmanager
def _alone(checkpoint: Checkpoint, folder: Path) -> Iterator[None]:
    """Two runs for one model would share their work files, and two for one folder their pack."""
    locks, target = home() / "locks", _digest([str(folder.resolve())])[0]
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
    return int(tokens * 2 * checkpoint.config.hidden_size * (len(EXIT_LAYERS) + 1))


def assemble(
    model: Model,
    draft: Model | None,
    trainable: TrainableHead,
    texts: Sequence[Text],
    held_out: Sequence[Text],
    progress: Progress,
) -> Pack:
    """Round the head to int8, and calibrate it and the scorer on text that no drafter has seen."""
    progress("Calibrating", 0)
    trainable.head = trainable.head.map(Linear.quantized)
    tapped = [text for text in held_out if set(text.exits) == set(trainable.head.from_exits)]
    coverage, exits = calibrate(trainable, tapped)

    relative = next(shipped_packs("tokenizer", vocabulary_hash(model.checkpoint.tokenizer)), None)
    known = [*(relative.phrases.texts() if relative and relative.phrases else ())]
    known += [text.phrase for text in texts]
    unseen = {tuple(text.ids.tolist()) for text in held_out}
    phrases = Phrases.of([each for each in known if tuple(each[0].tolist()) not in unseen] or known)
    frequent, about = trainable.frequent.cpu(), describe(model.checkpoint)
    pack = Pack(about, trainable.shape, trainable.head, frequent, coverage, exits, {}, phrases)

    workspaces = Workspaces(model, pack, draft, max(len(text.ids) for text in held_out))
    names = tuple(ModelFiles(model.checkpoint, pack, draft.checkpoint if draft else None).drafters)
    cases: list[Case] = []
    with workspaces.lease(names, exit_layer=0) as (runner, drafters):
        for number, text in enumerate(random.Random(0).sample(held_out, len(held_out))):
            progress("Calibrating", (1 + number) / (2 + len(held_out)))
            cases += collect_cases(runner, drafters, trainable, text, seed=number)
    scorer = fit_scorer(cases, names) if cases else None
    progress("Calibrating", 1)
    return replace(
        pack,
        phrases=Phrases.of(known + [text.phrase for text in held_out]),
        scorer=scorer,
        draft_model=draft.checkpoint.address if draft else None,
        recipe={"held_out_tokens": sum(text.answer_tokens for text in tapped)},
    )


def _budgets(minutes: float | None, tokens: int | None, steps: int | None) -> tuple[Budget, Budget]:
    if tokens is not None:
        check_number("tokens", tokens, int, least=2000)
    if steps is not None:
        check_number("steps", steps, int, least=1)
    if minutes is None:
        return Budget(tokens or TOKENS), Budget(steps or STEPS)
    check_number("minutes", minutes, float, least=0.01)
    return (
        Budget(tokens or math.inf, 60 * minutes * CORPUS_SHARE),
        Budget(steps or math.inf, 60 * minutes * HEAD_SHARE),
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


def _digest(parts: Sequence[str]) -> list[str]:
    return [hashlib.sha256(" ".join(parts).encode()).hexdigest()[:12]] if parts else []
