"""A workspace is the caches that one run needs: the model's, and those of its drafters."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from dssd.drafters.copy import CopyDrafter
from dssd.drafters.custom import CheckedDrafter, DrafterClass
from dssd.drafters.draft_model import DraftNetwork
from dssd.drafters.grammar import GrammarDrafter
from dssd.drafters.head import HeadNetwork, HeadWeights
from dssd.drafters.neural import NeuralDrafter
from dssd.drafters.phrase import PhraseDrafter
from dssd.drafters.protocol import Drafter
from dssd.model.loading import AnyModel
from dssd.model.runner import Runner
from dssd.model.transformer import Model
from dssd.pack.stored import Pack
from dssd.records.generation import shared_length

REWRITTEN = 8  # tokens at a prompt's end, which a template may write otherwise in the next turn
LONG_START = 256  # tokens that take long enough to be worth the end of another conversation


@dataclass
class _Workspace:
    runner: Runner
    heads: dict[int, HeadNetwork] = field(default_factory=dict)  # by exit layer
    draft: DraftNetwork | None = None
    custom: dict[str, Drafter] = field(default_factory=dict)  # by name
    owner: str | None = None  # of its last request
    prompt_length: int = 0

    def continued_by(self, ids: Sequence[int]) -> int:
        """The tokens that it would save these ids, or 0 if they are another conversation's."""
        shared = shared_length(self.runner.cached, ids)
        lost = len(self.runner.cached) - shared
        goes_on = shared >= max(self.prompt_length - REWRITTEN, self.prompt_length * 0.8)
        return shared if goes_on or shared > max(LONG_START, lost) else 0


class Workspaces:
    def __init__(
        self,
        model: AnyModel,
        pack: Pack | None,
        draft: AnyModel | None,
        context: int,
        custom: Mapping[str, DrafterClass] = {},
        conversations: int = 1,
    ) -> None:
        """So many `conversations` keep their caches."""
        self._custom, self._conversations = custom, conversations
        self._model, self._draft, self._context = model, draft, context
        self._head = None
        if pack and pack.head and isinstance(model, Model):
            self._head = HeadWeights(model, pack.head)
        self._phrases = pack.phrases if pack else None
        # Each open stream has a workspace to itself. The one that has been idle longest is first.
        self._idle: list[_Workspace] = []
        self._choosing = threading.RLock()  # a collected stream may return its own at any moment

    @contextmanager
    def lease(
        self,
        chosen: Sequence[str | Drafter],
        exit_layer: int | None = None,
        prediction: Sequence[int] = (),
        reuse: Sequence[int] = (),
        owner: str | None = None,
    ) -> Iterator[tuple[Runner, list[Drafter]]]:
        """The caches keep as much of this owner's earlier text as `reuse` starts with."""
        space = self._take(reuse, owner) or self._new_workspace()
        space.prompt_length, reuse = len(reuse), reuse if space.owner == owner else ()
        space.owner = owner
        space.runner.rewind(reuse)
        for network in (*space.heads.values(), space.draft):
            if network:
                network.rewind(reuse)

        def build(name: str | Drafter) -> Drafter:
            if not isinstance(name, str):
                return CheckedDrafter(name, self._model.vocab, self._model.depth)
            if name in self._custom:
                if name not in space.custom:
                    space.custom[name] = self._custom[name].make()
                return build(space.custom[name])
            if name == "head" and self._head and exit_layer is not None:
                if exit_layer not in space.heads:
                    space.heads[exit_layer] = HeadNetwork(self._head, space.runner, exit_layer)
                return NeuralDrafter(space.heads[exit_layer])
            if name == "draft" and space.draft:
                return NeuralDrafter(space.draft)
            if name == "phrase" and self._phrases:
                return PhraseDrafter(self._phrases)
            return GrammarDrafter() if name == "grammar" else CopyDrafter(prediction)

        try:
            yield space.runner, [build(each) for each in chosen]
        finally:
            with self._choosing:
                self._idle.append(space)
                del self._idle[: -self._conversations]

    def _take(self, ids: Sequence[int], owner: str | None) -> _Workspace | None:
        """The one of this conversation, or an empty one, or the oldest if there may be no more."""
        with self._choosing:
            saved = {n: s.continued_by(ids) for n, s in enumerate(self._idle) if s.owner == owner}
            if any(saved.values()):
                return self._idle.pop(max(saved, key=saved.__getitem__))
            empty = [n for n, space in enumerate(self._idle) if not space.runner.cached]
            if empty or len(self._idle) >= self._conversations:
                return self._idle.pop(min(empty, default=0))
        return None

    def _new_workspace(self) -> _Workspace:
        exits = self._head.head.layers_read if self._head else []
        space = _Workspace(Runner(self._model, self._context, exits))
        if self._draft:
            space.draft = DraftNetwork(self._draft, self._context, self._model.vocab)
        return space
