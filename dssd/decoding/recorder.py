"""Writes a request's record: each round as it ends, and then each whole run."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dssd.decoding.request import Request
from dssd.decoding.round import Outcome
from dssd.kernels.layout import chain
from dssd.model.runner import Runner
from dssd.records.generation import FinishReason, Generation
from dssd.records.parts import Candidate, DraftNode, Round, Setup
from dssd.records.status import RunHeader
from dssd.text.token_labels import TokenLabels
from dssd.text.transcript import Part


class Recorder:
    def __init__(self, request: Request, setup: Setup, labels: TokenLabels, private: bool) -> None:
        """A `private` pack's drafts may quote its owner's text, so only accepted ones are kept."""
        self._request, self._label, self._private = request, labels.token, private
        self.header = RunHeader(
            request.inputs, setup, request.possible_sources, request.exit_layer, request.compare
        )
        self.generation: Generation | None = None
        self._rounds, self._sources = list[Round](), list[str]()  # of the current run

    def add(
        self, outcome: Outcome, kept: int, parts: Sequence[Part], start: float, **figures: Any
    ) -> Round:
        """The answer took the first `kept` of the round's tokens, and released these `parts`."""
        label, row, ids = self._label, outcome.tree.row, outcome.ids[:kept]
        self._sources += outcome.sources[:kept]
        round_ = Round(
            ids,
            outcome.sources[:kept],
            pieces=tuple((part, self._sources[place]) for part, place in parts),
            plain=self.generation is not None,
            tree=tuple(
                DraftNode(n.token, label(n.token).text, n.source, n.probability, row(n.parent))
                for n in outcome.tree.nodes[1:]
            ),
            texts=tuple(label(token).text for token in ids),
            places=tuple(place for _, place in parts),
            candidates=tuple(
                tuple(
                    Candidate(each.token, label(each.token).text, each.probability) for each in said
                )
                for said in outcome.candidates[:kept]
            ),
            origins=outcome.origins[:kept],
            draft_seconds=outcome.draft_seconds,
            verify_seconds=outcome.verify_seconds,
            **figures,
            seconds=time.perf_counter() - start,  # last, so that the recording is counted too
        )
        self._rounds.append(round_.without_rejected() if self._private else round_)
        return self._rounds[-1]

    def finish(self, runner: Runner, reason: FinishReason, reused: int) -> None:
        """The first run that finishes is the answer, and a second is its plain run."""
        request, header = self._request, self.header
        seed = request.sampler.seed if request.sampler.temperature else None
        run = Generation(
            request.prompt_ids, tuple(self._rounds), reason, seed=seed, reused_tokens=reused
        )
        self._rounds, self._sources = [], []
        if self.generation is None:
            self.generation = replace(
                run,
                possible_sources=header.possible_sources,
                exit_layer=header.exit_layer,
                inputs=header.inputs,
                setup=header.setup,
            )
            return
        both, gap = replace(self.generation, ar=run), None
        if (at := both.first_difference) is not None:
            before = [*request.prompt_ids, *run.ids[:at]]
            logits = runner.verify(chain(before[-1:], len(before) - 1))[0]
            gap = float(logits[run.ids[at]] - logits[both.ids[at]])
        self.generation = replace(both, logit_gap=gap)
