"""A workspace is the caches that one run needs: the model's, and those of its drafters."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from dssd.drafters.copy import CopyDrafter
from dssd.drafters.custom import CheckedDrafter, DrafterClass
from dssd.drafters.draft_model import DraftNetwork
from dssd.drafters.head import HeadNetwork, HeadWeights
from dssd.drafters.neural import NeuralDrafter
from dssd.drafters.phrase import PhraseDrafter
from dssd.drafters.protocol import Drafter
from dssd.model.loading import AnyModel
from dssd.model.runner import Runner
from dssd.model.transformer import Model
from dssd.pack.stored import Pack


@dataclass
class _Workspace:
    runner: Runner
    heads: dict[int, HeadNetwork] = field(default_factory=dict)  # by exit layer
    draft: DraftNetwork | None = None
    custom: dict[str, Drafter] = field(default_factory=dict)  # by name


class Workspaces:
    def __init__(
        self,
        model: AnyModel,
        pack: Pack | None,
        draft: AnyModel | None,
        context: int,
        custom: Mapping[str, DrafterClass] = {},
    ) -> None:
        self._custom = custom
        self._model, self._draft, self._context = model, draft, context
        self._head = None
        if pack and pack.head and isinstance(model, Model):
            self._head = HeadWeights(model, pack.head)
        self._phrases = pack.phrases if pack else None
        # Each open stream has a workspace to itself. Usually one serves them all.
        self._idle: deque[_Workspace] = deque(maxlen=1)

    @contextmanager
    def lease(
        self,
        chosen: Sequence[str | Drafter],
        exit_layer: int | None = None,
        prediction: Sequence[int] = (),
        reuse: Sequence[int] = (),
    ) -> Iterator[tuple[Runner, list[Drafter]]]:
        """The caches keep as much of their last text as `reuse` starts with."""
        try:
            space = self._idle.pop()
        except IndexError:
            space = self._new_workspace()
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
            return CopyDrafter(prediction)

        try:
            yield space.runner, [build(each) for each in chosen]
        finally:
            self._idle.append(space)

    def _new_workspace(self) -> _Workspace:
        exits = self._head.head.layers_read if self._head else []
        space = _Workspace(Runner(self._model, self._context, exits))
        if self._draft:
            space.draft = DraftNetwork(self._draft, self._context, self._model.vocab)
        return space
