"""One stage of training: write a corpus, teach it to the head, and make a pack of both."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from dssd.decoding.model_files import ModelFiles
from dssd.decoding.workspaces import Workspaces
from dssd.errors import InputError
from dssd.files import digest
from dssd.kernels.protocol import Linear
from dssd.model.checkpoint import Checkpoint
from dssd.model.loading import AnyModel
from dssd.model.tokenizer import vocabulary_hash
from dssd.model.transformer import Model
from dssd.pack.finding import describe, mismatch, shipped_packs
from dssd.pack.phrases import Phrase, Phrases
from dssd.pack.stored import Pack, TrainedHead
from dssd.progress import Progress
from dssd.training.budget import Budget
from dssd.training.calibrate import calibrate
from dssd.training.corpus import Text, read_corpus, write_corpus
from dssd.training.corpus_sampler import ANSWER, Prompting
from dssd.training.fit_head import fit
from dssd.training.fit_scorer import Case, collect_cases, fit_scorer
from dssd.training.trainable_head import TrainableHead, head_layers
from dssd.training.warm_start import copy_head, translate

HELD_OUT_TOKENS = 8000  # if that is between one text in 25 and one in 8
PHRASE_TOKENS = 2_500_000  # the most that a pack keeps, which take 16 MB


@dataclass(frozen=True)
class Start:
    """The pack whose head and phrases a stage goes on from."""

    pack: Pack
    checkpoint: Checkpoint  # of its model


@dataclass(frozen=True)
class Stage:
    model: AnyModel
    draft: AnyModel | None
    prompting: Prompting
    writing: Budget
    learning: Budget

    def run(self, start: Start | None, work: Path, progress: Progress) -> Pack:
        """Its recipe counts the tokens and steps of the head's whole training for this model."""
        model, checkpoint = self.model, self.model.checkpoint
        fits = start is not None and not mismatch(start.pack, checkpoint)
        earlier = start.pack.recipe if start and fits else {}
        seen = earlier.get("corpus_tokens", 0)
        layers = stored_layers(model.depth) if checkpoint.family else []
        write_corpus(model, layers, self.prompting, self.writing, work, progress, seen)
        texts = read_corpus(work)
        size = sum(len(text.ids) for text in texts)
        every = min(max(size // HELD_OUT_TOKENS, 8), 25)
        held_out = texts[::every]
        del texts[::every]

        trainable, done = None, 0
        if checkpoint.family:
            trainable = self._starting_head(start, fits, texts, progress)
            state = digest(size, seen, self.learning, start and start.checkpoint.fingerprint)
            # Smaller steps for a head that has learnt much, or new text would displace the rest.
            path, share = work / f"head-{state}.safetensors", size / (size + seen)
            done = fit(trainable, texts, self.learning, path, progress, share)

        relatives = shipped_packs("tokenizer", vocabulary_hash(checkpoint.tokenizer))
        known = [*_phrases(next(relatives, None)), *_phrases(start.pack if start else None)]
        pack = self._assemble(trainable, known, texts, held_out, progress)
        recipe = {"corpus_tokens": seen + size, "steps": earlier.get("steps", 0) + done}
        return replace(pack, recipe=recipe | dict(pack.recipe))

    def _starting_head(
        self, start: Start | None, fits: bool, texts: Sequence[Text], progress: Progress
    ) -> TrainableHead:
        kernels, inherited = self.model.kernels, _phrases(start.pack if start else None)
        trainable = TrainableHead(self.model.checkpoint, texts, kernels.device, inherited)
        if start and start.pack.head:
            if start.pack.head.shape != trainable.shape:
                raise InputError(
                    f"The head of {start.checkpoint.name} has another width than this one needs."
                )
            head = start.pack.head.weights
            if not fits:
                source = Model(start.checkpoint, kernels)
                head = translate(head, source, trainable, texts[::-1], progress)
            copy_head(trainable, head)
        return trainable

    def _assemble(
        self,
        trainable: TrainableHead | None,
        known: Sequence[Phrase],
        texts: Sequence[Text],
        held_out: Sequence[Text],
        progress: Progress,
    ) -> Pack:
        """Round the head to int8, and calibrate it and the scorer on text that neither has seen."""
        model, draft = self.model, self.draft
        progress("Calibrating", 0)
        head, tapped = None, held_out
        if trainable:
            trainable.head = weights = trainable.head.map(Linear.quantized)
            tapped = [text for text in held_out if set(text.exits) >= set(weights.from_exits)]
            fitted = calibrate(trainable, tapped)
            head = TrainedHead(trainable.shape, weights, trainable.frequent.cpu(), *fitted)

        room = PHRASE_TOKENS - sum(len(text.ids) for text in held_out)
        kept = richest_in_answers([*known, *(text.phrase for text in texts)], room)
        unseen = {tuple(text.ids.tolist()) for text in held_out}
        phrases = Phrases.of([one for one in kept if tuple(one[0].tolist()) not in unseen] or kept)
        pack = Pack(describe(model.checkpoint), head, {}, phrases)

        workspaces = Workspaces(model, pack, draft, max(len(text.ids) for text in held_out))
        files = ModelFiles(model.checkpoint, pack, draft.checkpoint if draft else None)
        names, cases = tuple(files.drafters), list[Case]()
        with workspaces.lease(names, exit_layer=0) as (runner, drafters):
            for number, text in enumerate(random.Random(0).sample(held_out, len(held_out))):
                progress("Calibrating", (1 + number) / (2 + len(held_out)))
                cases += collect_cases(runner, drafters, trainable, text, seed=number)
        scorer = fit_scorer(cases, names) if cases else None
        progress("Calibrating", 1)
        return replace(
            pack,
            phrases=Phrases.of(kept + [text.phrase for text in held_out]),
            scorer=scorer,
            draft_model=draft.checkpoint.address if draft else None,
            recipe={"held_out_tokens": sum(text.answer_tokens for text in tapped)},
        )


def stored_layers(depth: int) -> list[int]:
    exits, middle = head_layers(depth)
    return sorted({*exits, *middle})


def _phrases(pack: Pack | None) -> list[Phrase]:
    return list(pack.phrases.texts()) if pack and pack.phrases else []


def richest_in_answers(texts: Sequence[Phrase], tokens: int) -> list[Phrase]:
    """As many different texts as fit, in their order. Answers are what a drafter has to foresee."""
    texts = list({tuple(ids.tolist()): (ids, roles) for ids, roles in texts}.values())
    ranked = sorted(range(len(texts)), key=lambda at: -(texts[at][1] == ANSWER).mean())
    chosen = [at for at in ranked if (tokens := tokens - len(texts[at][0])) >= 0]
    return [texts[at] for at in sorted(chosen)]
