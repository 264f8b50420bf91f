"""One run's answer: how its tokens are picked, and what is made of them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dssd.decoding.request import Request, RequestBuilder
from dssd.kernels.protocol import Floats
from dssd.model.checkpoint import Checkpoint
from dssd.records.generation import FinishReason
from dssd.records.parts import Logprob, TokenLogprobs
from dssd.text.token_labels import TokenLabels
from dssd.text.tool_calls import call_reader
from dssd.text.transcript import Part, Transcript

LEAST_LOGPROB = -9999.0  # which the OpenAI API gives for a probability of 0


def _note_logprobs(
    found: list[TokenLogprobs], labels: TokenLabels, count: int, logits: Floats, token: int
) -> None:
    gaps, count = logits - logits.max(), min(count, len(logits))
    total = float(np.log(np.exp(gaps).sum(dtype=np.float64)))
    top = np.argpartition(-gaps, count - 1)[:count].tolist() if count else []
    own, *best = (
        Logprob(id_, labels.token(id_).text, max(float(gaps[id_]) - total, LEAST_LOGPROB))
        for id_ in (token, *sorted(top, key=lambda id_: (-gaps[id_], id_)))
    )
    found.append(TokenLogprobs(own, tuple(best)))


class Answer:
    def __init__(
        self, request: Request, checkpoint: Checkpoint, builder: RequestBuilder, context: int
    ) -> None:
        self._request, prompt = request, request.prompt_ids
        self.text = list(prompt)  # and then the answer
        self._wanted = len(prompt) + request.max_new_tokens
        self.end = min(self._wanted, context)
        self.reason: FinishReason | None = None
        self._logprobs: list[TokenLogprobs] = []  # of the current round
        note = partial(_note_logprobs, self._logprobs, builder.labels, request.logprobs or 0)
        self.sampler = replace(
            request.sampler,
            constraint=builder.grammars.constraint(request.grammar) if request.grammar else None,
            report=None if request.logprobs is None else note,
        )
        tokenizer, before = checkpoint.tokenizer, prompt if request.continues else ()
        self._transcript = Transcript(
            tokenizer, checkpoint.end_ids, request.stops, before, request.ignore_eos
        )
        self._calls, self._end_ids = None, checkpoint.end_ids
        if request.tools and request.call_form:
            self._calls = call_reader(request.call_form, request.tools, tokenizer, prompt)

    def add(self, ids: Sequence[int]) -> tuple[int, list[Part], dict[str, Any]]:
        """How many of a round's tokens it takes, the text that they release, and the further
        fields of that round's record."""
        kept, parts = self._transcript.feed(ids)
        self.text += ids[:kept]
        if self._transcript.stopped or len(self.text) == self.end:
            parts += self._transcript.flush()
            cut: FinishReason = "length" if self.end == self._wanted else "context"
            self.reason = "stop" if self._transcript.stopped else cut
        more: dict[str, Any] = {
            "logprobs": tuple(e for e in self._logprobs[:kept] if e.token.id not in self._end_ids)
        }
        self._logprobs.clear()
        if self._calls and (tools := self._request.tools):
            content = self._calls.feed("".join(text for text, _ in parts))
            rest, calls = self._calls.finish() if self.reason else ("", [])
            more |= {
                "content": content + rest,
                "tool_calls": tuple(calls[: None if tools.parallel else 1]),
            }
        return kept, parts, more
