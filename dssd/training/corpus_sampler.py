"""Decides each token of the texts that a model writes: a request, its answer, and more turns."""

import random
from collections.abc import Generator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dssd.errors import InputError
from dssd.kernels.protocol import Floats
from dssd.model.checkpoint import Checkpoint
from dssd.sampling import Sampler
from dssd.text.template import render
from dssd.training.prompt_seeds import draw_seed

GIVEN, REQUEST, ANSWER = range(
    3
)  # a token is from a template or prompt seed, or part of either turn
LONGEST_ANSWER = 176
TEMPERATURES = (0.0, 0.0, 0.4, 0.7)  # of answers: mostly near greedy, as in use
BASE_TEMPERATURES = (0.0, 0.7, 0.8, 0.8, 0.9, 1.0)  # a greedy base model mostly loops
LOOP = 24  # an answer ends when its last so many tokens have come twice before
OWN_PROMPTS = 0.75  # the share of texts that start from the user's prompts, if there are any

# Yields tokens with their role, and is sent the logits that follow them.
Script = Generator[tuple[list[int], int], Floats, None]


@dataclass(frozen=True)
class Prompting:
    own: Sequence[list[int]]  # the user's prompts
    template_kwargs: Mapping[str, Any]


class CorpusSampler:
    def __init__(self, checkpoint: Checkpoint, slots: int, prompting: Prompting) -> None:
        prompts, options = prompting.own, prompting.template_kwargs
        self._longest_opening, self._prompts = max(slots // 2, slots - LONGEST_ANSWER), prompts
        self._tokenizer, self._ends = checkpoint.tokenizer, checkpoint.end_ids
        self._chat = bool(self._tokenizer.chat_template)
        self._before = self._after = self._between = ""
        if self._chat:
            turns = [{"role": role, "content": "\0"} for role in ("user", "assistant", "user")]
            self._before, self._after = render(self._tokenizer, turns[:1], options).split("\0")
            with suppress(InputError):  # a template may know single turns only
                self._between = render(self._tokenizer, turns, options).split("\0")[-2]

    def write(self, rng: random.Random) -> Script:
        seed, ids = draw_seed(rng, self._chat), list[int]()
        sampler = Sampler(temperature=0.9, top_k=60, seed=rng.getrandbits(63))
        logits = np.empty(0, np.float32)

        def emit(tokens: list[int], role: int) -> Script:
            nonlocal logits
            ids.extend(tokens)
            logits = yield tokens, role

        def go_on(role: int, least: int, most: int) -> Script:
            """Stops at the end of a sentence, before the limit would cut one."""
            for length in range(most):
                if length < least:
                    logits[list(self._ends)] = -np.inf
                token = sampler.pick(logits, ids)
                if token not in self._ends or role == ANSWER:
                    yield from emit([token], role)
                late = length > max(least, 0.75 * most)
                ends = late and self._tokenizer.decode([token]).endswith((".", "?", "\n"))
                if token in self._ends or ends or _loops(ids[len(ids) - length :]):
                    return

        if self._prompts and rng.random() < OWN_PROMPTS:
            seed = replace(seed, follow_ups=())
            yield from emit(self._shortened(rng.choice(self._prompts)), GIVEN)
        else:
            opening = self._encode(self._before + seed.opening, whole=not self._chat)
            yield from emit(self._shortened(opening) or [0], GIVEN)
            if self._chat:
                yield from go_on(REQUEST, seed.least, seed.most)
                if closing := self._encode(seed.closing + self._after):
                    yield from emit(closing, GIVEN)

        sampler = replace(
            sampler, temperature=rng.choice(TEMPERATURES if self._chat else BASE_TEMPERATURES)
        )
        yield from go_on(ANSWER, 0, LONGEST_ANSWER)
        for follow_up in seed.follow_ups if self._between else ():
            turn = self._encode(self._between + follow_up + self._after)
            yield from emit(turn[turn[0] == ids[-1] :], GIVEN)  # the answer may have closed itself
            yield from go_on(ANSWER, 0, LONGEST_ANSWER)

    def _encode(self, text: str, whole: bool = False) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=whole))

    def _shortened(self, ids: list[int]) -> list[int]:
        """Without its middle, if it leaves no room for an answer."""
        half = self._longest_opening // 2
        return ids if len(ids) <= 2 * half else ids[:half] + ids[-half:]


def _loops(ids: list[int]) -> bool:
    tail = ids[-LOOP:]
    starts = (at for at, token in enumerate(ids[:-LOOP]) if token == tail[0])
    return sum(ids[at : at + LOOP] == tail for at in starts) >= 2
