"""The parts of a run's record. docs/formats.md describes them as they are saved."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

Piece = tuple[str, str]  # text, source
Setting = bool | int | float | str | list[str] | None


class Token(NamedTuple):
    id: int
    text: str  # as it reads in the middle of a text
    piece: str  # as the vocabulary spells it
    kind: Literal["text", "reserved", "byte", "unknown"]
    score: float | None  # its log probability, in a Unigram vocabulary


class DraftNode(NamedTuple):
    """A node of a round's tree. Row 0 is the root, and the drafts are rows 1, 2 and so on."""

    id: int
    text: str
    source: str
    chance: float  # by the planner, that the whole path down to here is accepted
    parent: int  # its row


class Candidate(NamedTuple):
    id: int
    text: str
    chance: float  # by the head


class Origin(NamedTuple):
    """Where a copied token was found."""

    part: Literal["prompt", "prediction", "answer"]
    place: int  # its index among that part's tokens
    matched: int  # how many tokens before it equal the last ones of the text


class Logprob(NamedTuple):
    """By the model itself: before any penalty, temperature or schema."""

    id: int
    text: str
    logprob: float


class TokenLogprobs(NamedTuple):
    token: Logprob
    top: tuple[Logprob, ...]  # the likeliest at its place, best first


class ToolCall(NamedTuple):
    name: str
    arguments: str  # a JSON object


def accepted_path[T](
    children: Mapping[tuple[int, T], int], pick: Callable[[int], T]
) -> tuple[list[int], T]:
    """Walk down a tree from row 0, while a child is the model's own pick. `children` has each row
    under its parent's row and its token. Returns the rows, and the pick that no child had."""
    path = [0]
    while (path[-1], token := pick(path[-1])) in children:
        path.append(children[path[-1], token])
    return path, token


@dataclass(frozen=True)
class Inputs:
    messages: tuple[tuple[str, str], ...] = ()  # role, content
    tokens: tuple[Token, ...] = ()  # of the whole prompt, with its template
    prediction: tuple[Token, ...] = ()
    dropped: str = ""  # the prompt's characters that the tokenizer leaves out
    settings: tuple[tuple[str, Setting], ...] = ()


@dataclass(frozen=True)
class Setup:
    """What a run was made on. None is unknown."""

    model: str | None = None
    device: str | None = None
    kernels: str | None = None
    threads: int | None = None
    clock_mhz: int | None = None
    drafters: tuple[str, ...] = ()  # all that the engine has
    draft_model: str | None = None
    pass_seconds: tuple[float, ...] = ()  # for 1 row, 2 rows and so on, as the engine knew them
    notice: str | None = None  # why it is slower than it could be
    weights: str | None = None  # their type, such as BF16 or Q4_K_M
    pack_from: str | None = None  # the model whose pack it has borrowed
    chat: bool = True  # it has a chat template. A base model continues a text.
    batch_seconds: tuple[tuple[int, float], ...] = ()  # by rows, for passes that requests share


@dataclass(frozen=True)
class Round:
    """What one pass added. A run's first round is the prefill, which adds one token."""

    ids: tuple[int, ...]
    sources: tuple[str, ...]
    pieces: tuple[Piece, ...]
    seconds: float  # the engine's time for the whole round, without any wait for the consumer
    plain: bool = False  # it belongs to the autoregressive run of a comparison
    tree: tuple[DraftNode, ...] = ()
    draft_seconds: float = 0.0
    verify_seconds: float = 0.0
    usual_seconds: float = 0.0  # what such a pass had taken before this request
    texts: tuple[str, ...] = ()  # of each id
    places: tuple[int, ...] = ()  # for each piece, its first token's index in the run's ids
    candidates: tuple[tuple[Candidate, ...], ...] = ()  # the head's, for each id; none if unasked
    drafter_seconds: tuple[tuple[str, float], ...] = ()  # by each drafter's first source
    withheld: tuple[str, ...] = ()  # the sources of the drafts that are left out of `tree`
    origins: tuple[Origin | None, ...] = ()  # for each id, if any was copied
    logprobs: tuple[TokenLogprobs, ...] = ()  # if asked for: of each id but an end token
    content: str | None = None  # with tools: what it released of the text beside the calls
    tool_calls: tuple[ToolCall, ...] = ()  # in the last round

    @property
    def said(self) -> str:
        """The text that it released, without any tool calls."""
        return "".join(text for text, _ in self.pieces) if self.content is None else self.content

    @property
    def drafted(self) -> tuple[str, ...]:
        """The source of every draft that the pass checked."""
        return (*(node.source for node in self.tree), *self.withheld)

    def without_rejected(self) -> "Round":
        """With no token that the answer lacks. The counts stay."""
        path = self.path[1:]
        kept = (self.tree[row - 1]._replace(parent=depth) for depth, row in enumerate(path))
        others = (node.source for row, node in enumerate(self.tree, 1) if row not in path)
        return replace(self, tree=tuple(kept), candidates=(), withheld=tuple(others))

    @property
    def path(self) -> list[int]:
        """The rows of the root and of the drafts that were kept."""
        children: dict[tuple[int, int | None], int]
        children = {(node.parent, node.id): row for row, node in enumerate(self.tree, 1)}
        picks = iter(self.ids)
        return accepted_path(children, lambda _: next(picks, None))[0]

    @property
    def rejected(self) -> list[DraftNode]:
        """The likeliest run of drafts that the model's own pick replaced."""
        chain, parent = [], self.path[-1]
        for row, node in enumerate(self.tree, 1):  # the likeliest come first
            if node.parent == parent and self.sources[-1] == "model":
                chain.append(node)
                parent = row
        return chain
