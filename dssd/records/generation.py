"""The record of a run. It stores counts and times, and every rate is derived here."""

import operator
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from itertools import accumulate, pairwise, takewhile
from typing import Any, Literal

from dssd.records.parts import Inputs, Piece, Round, Setup, TokenLogprobs, ToolCall

Timeline = list[tuple[float, str, str]]  # seconds since the first token, text, source
FinishReason = Literal["stop", "length", "context"]

DRIFT = 1.2  # the machine's speed may differ by this factor between two runs without a warning


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Of the start that two texts have in common."""
    return sum(takewhile(bool, map(operator.eq, first, second)))


def acceptance_by_depth(sizes: Sequence[int], depths: int | None = None) -> list[float]:
    """The share of passes that kept at least one draft, at least two, and so on. `sizes` has the
    number of tokens that each pass gave, of which one is the model's own."""
    deepest = max(sizes, default=1) - 1 if depths is None else depths
    return [sum(size > depth for size in sizes) / len(sizes) for depth in range(1, deepest + 1)]


@dataclass(frozen=True)
class Generation:
    prompt_ids: list[int]
    rounds: tuple[Round, ...]
    finish_reason: FinishReason
    possible_sources: tuple[str, ...] = ("model",)
    exit_layer: int | None = None
    seed: int | None = None  # None for greedy decoding
    ar: "Generation | None" = None  # the autoregressive run, if one was made
    reused_tokens: int = 0  # of the prompt, which were still cached
    logit_gap: float | None = None  # between the two runs' tokens, where they first differ
    inputs: Inputs = field(default_factory=Inputs)
    setup: Setup = field(default_factory=Setup)
    # Runs of the same request with one drafter each, if the methods were raced.
    alone: "tuple[Generation, ...]" = ()

    def raced_with(self, others: Iterable["Generation"]) -> "Generation":
        """Of those it keeps what a lane of the replay needs: the tokens and their times."""

        def lane(run: Generation) -> Generation:
            rounds = (replace(each.without_rejected(), origins=()) for each in run.rounds)
            return replace(run, rounds=tuple(rounds), prompt_ids=[], inputs=Inputs(), setup=Setup())

        return replace(self, alone=tuple(map(lane, others)))

    @property
    def ids(self) -> list[int]:
        return [token for round_ in self.rounds for token in round_.ids]

    @property
    def sources(self) -> list[str]:
        return [source for round_ in self.rounds for source in round_.sources]

    @property
    def pieces(self) -> list[Piece]:
        return [piece for round_ in self.rounds for piece in round_.pieces]

    @property
    def text(self) -> str:
        return "".join(text for text, _ in self.pieces)

    @property
    def content(self) -> str:
        """The text without its tool calls."""
        return "".join(round_.said for round_ in self.rounds)

    @property
    def tool_calls(self) -> list[ToolCall]:
        return list(self.rounds[-1].tool_calls)

    @property
    def logprobs(self) -> list[TokenLogprobs]:
        return [each for round_ in self.rounds for each in round_.logprobs]

    @property
    def predicted_tokens(self) -> int:
        """Those of the prediction that came in the answer, in order and not by chance."""
        prediction = [token.id for token in self.inputs.prediction]
        blocks = SequenceMatcher(None, prediction, self.ids).get_matching_blocks()
        return sum(block.size for block in blocks if block.size >= min(3, len(prediction)))

    @property
    def stats(self) -> Mapping[str, Any]:
        prefill, *passes = self.rounds
        tokens = len(self.ids)
        return {
            "tokens": tokens,
            "passes": len(passes),
            "tau": (tokens - 1) / len(passes) if passes else 1.0,
            "first_token_seconds": prefill.seconds,
            "decode_seconds": sum(round_.seconds for round_ in passes),
            "draft_seconds": sum(round_.draft_seconds for round_ in passes),
            "verify_seconds": sum(round_.verify_seconds for round_ in passes),
            "drafted": dict(Counter(source for round_ in passes for source in round_.drafted)),
            "by_source": dict(Counter(self.sources)),
            "reused_tokens": self.reused_tokens,
        }

    @property
    def decode_tokens_per_s(self) -> float:
        """Tokens after the first, over the time from the first to the last. 0 if there are none."""
        stats = self.stats
        seconds = stats["decode_seconds"]
        return float((stats["tokens"] - 1) / seconds) if seconds else 0.0

    @property
    def speedup(self) -> float | None:
        """None without a comparison, or when the answer was too short to have a speed."""
        if self.ar is None or not self.ar.decode_tokens_per_s:
            return None
        return self.decode_tokens_per_s / self.ar.decode_tokens_per_s

    @property
    def end_to_end_speedup(self) -> float | None:
        """With the prefill, and the drafters' work on the prompt."""
        if self.ar is None or not (self.seconds and self.ar.seconds):
            return None
        return len(self.ids) / self.seconds / (len(self.ar.ids) / self.ar.seconds)

    @property
    def seconds(self) -> float:
        return sum(round_.seconds for round_ in self.rounds)

    @property
    def first_difference(self) -> int | None:
        """The index of the first token at which the two runs differ."""
        return None if self.ar is None or self.identical else shared_length(self.ids, self.ar.ids)

    @property
    def identical(self) -> bool | None:
        return None if self.ar is None else self.ids == self.ar.ids

    @property
    def drifted(self) -> bool:
        """Whether the machine was clearly slower in one of the runs, which skews the speedup."""
        if self.ar is None:
            return False
        faster, slower = sorted((self._slowness(), self.ar._slowness()))
        return slower > DRIFT * faster

    @property
    def spans(self) -> list[tuple[float, float]]:
        """When each round began and ended, in seconds since the first token."""
        durations = (round_.seconds for round_ in self.rounds)
        return list(pairwise(accumulate(durations, initial=-self.rounds[0].seconds)))

    @property
    def timelines(self) -> dict[str, Timeline]:
        """When each piece came: under "dssd", under "ar" if the run was compared, and under
        "alone 0", "alone 1" and so on."""
        timelines = {"dssd": self._timeline()}
        if self.ar is not None:
            timelines["ar"] = self.ar._timeline()
        return timelines | {f"alone {n}": run._timeline() for n, run in enumerate(self.alone)}

    def _slowness(self) -> float:
        usual = sum(round_.usual_seconds for round_ in self.rounds[1:])
        return float(self.stats["verify_seconds"] / usual) if usual else 1.0

    def _timeline(self) -> Timeline:
        timeline, ends = Timeline(), [end for _, end in self.spans]
        for round_, end in zip(self.rounds, ends, strict=True):
            timeline += [(end, text, source) for text, source in round_.pieces]
        if not self.rounds[-1].pieces:  # an end token shows nothing, but it took its time
            timeline.append((ends[-1], "", "model"))
        return timeline
