"""What a benchmark is asked, who takes part, and what is measured."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

PLAIN, DRAFTING = "plain", "dssd"  # the two contenders that every benchmark has
COPYING = "only-copy"  # which it has too, unless DSSD has no other drafter


@dataclass(frozen=True)
class Plan:
    model: str
    prompts: str | None = None  # a file, or None for our own few
    count: int | None = None  # at most this many of them, evenly from each task
    max_new_tokens: int = 128
    temperature: float = 0.0
    seed: int = 0
    system: str | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    json_schema: str | None = None
    peers: bool = False
    ablate: bool = False
    only: Sequence[str] = ()  # patterns for the names of the further contenders
    transformers_count: int | None = None  # it is slow, so it may take fewer prompts
    assistant: str | None = None  # the peers' draft model
    llama_server: str | None = None  # the program, if it is not the one on PATH
    loading: Mapping[str, Any] = field(default_factory=dict)  # for `Engine.load`


@dataclass(frozen=True)
class Contender:
    name: str
    about: str
    process: str  # contenders may share one
    baseline: str  # the contender that is its own plain decoding
    settings: Sequence[Mapping[str, Any]] = ({},)  # the warm-up finds the fastest of these


@dataclass(frozen=True)
class Measurement:
    """One contender's answer to one prompt."""

    ids: list[int]
    first_token_seconds: float
    decode_seconds: float
    timed_tokens: int  # those that came in `decode_seconds`
    peak_bytes: int = 0
    # Only DSSD gives these.
    rounds: Sequence[int] = ()  # tokens from each pass
    rows: int = 0  # in all passes
    draft_seconds: float = 0.0
    by_source: Mapping[str, int] = field(default_factory=dict)
    finish_reason: str | None = None


@dataclass(frozen=True)
class Trial:
    """One prompt, and everyone's answer to it."""

    task: str
    prompt_tokens: int
    measurements: Mapping[str, Measurement]
