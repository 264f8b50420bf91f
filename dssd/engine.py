"""The public face of the engine: load a model, then stream or generate."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from dssd.drafters.copy import CopyDrafter
from dssd.drafters.costs import measure_costs
from dssd.drafters.head import HeadDrafter, HeadWeights
from dssd.drafters.protocol import Drafter
from dssd.errors import InputError, check_number
from dssd.generation import Generation
from dssd.kernels import choose_kernels
from dssd.model.checkpoint import Checkpoint
from dssd.model.runner import Runner
from dssd.model.transformer import Model
from dssd.options import Options, as_list
from dssd.pack import Pack, find_pack
from dssd.progress import Progress, silent
from dssd.stream import Request, Stream
from dssd.text.prompt import Prompt, PromptEncoder

BUILT_IN: dict[str, type[CopyDrafter | HeadDrafter]] = {"copy": CopyDrafter, "head": HeadDrafter}
CACHE_SHARE = 0.5  # of free memory, when the caller does not choose a context


class Engine:
    def __init__(
        self,
        model: Model,
        pack: Pack | None = None,
        max_context: int | None = None,
        progress: Progress = silent,
    ) -> None:
        self.model, self.pack = model, pack
        self.tokenizer = model.checkpoint.tokenizer
        self.exit_layer = pack.shape.exit_layer if pack else None
        self.drafters = ("copy", "head") if pack else ("copy",)
        self.max_context = self._fit_context(max_context)
        self._encoder = PromptEncoder(self.tokenizer)
        self._head = HeadWeights(model, pack) if pack else None

        # Each open stream has a cache and drafters to itself. Usually one set serves them all.
        self._idle = deque([self._new_workspace()], maxlen=1)
        progress("Preparing the kernels (about 20 s, the first time)", 0)
        self.costs = measure_costs(self._idle[0][0])
        progress("Preparing the kernels (about 20 s, the first time)", 1)

    @classmethod
    def load(
        cls,
        model: str | os.PathLike[str],
        *,
        device: str = "auto",
        kernels: str = "auto",
        pack: str | os.PathLike[str] | None = None,
        max_context: int | None = None,
        progress: Progress = silent,
    ) -> "Engine":
        """Load a Hub id or a folder, with the pack that was made for it if there is one."""
        if max_context is not None:
            check_number("max_context", max_context, int, least=2)
        chosen = choose_kernels(device, kernels)
        checkpoint = Checkpoint(model, progress)
        found = find_pack(checkpoint, pack)
        return cls(Model(checkpoint, chosen, progress), found, max_context, progress)

    def generate(self, prompt: Prompt, **options: Any) -> Generation:
        """Answer a prompt. docs/python.md lists the options."""
        stream = self.stream(prompt, **options)
        deque(stream, maxlen=0)
        assert stream.generation is not None
        return stream.generation

    def stream(self, prompt: Prompt, **options: Any) -> Stream:
        """Answer round by round. Bad input is refused here, before the first round."""
        asked = Options.parse(options)
        sampler = asked.sampler(self.model.checkpoint.generation_settings)
        drafters = self._choose_drafters(asked)
        kinds = [BUILT_IN[drafter] if isinstance(drafter, str) else drafter for drafter in drafters]
        sources = [source for kind in kinds for source in kind.sources]
        request = Request(
            self._encode(prompt, asked),
            asked.max_new_tokens,
            self.max_context,
            sampler,
            asked.stops,
            bool(asked.compare),
            possible_sources=tuple(dict.fromkeys([*sources, "model"])),
            exit_layer=self.exit_layer if "head" in drafters else None,
        )
        return Stream(request, partial(self._lease, drafters), self.costs)

    def _encode(self, prompt: Prompt, asked: Options) -> list[int]:
        ids = self._encoder.encode(prompt, asked.chat_template_kwargs)
        if not ids:
            raise InputError("The model's tokenizer makes no tokens of this prompt.")
        if len(ids) >= self.max_context:
            raise InputError(
                f"The prompt has {len(ids):,} tokens, and the context of {self.max_context:,} "
                "must hold both it and the answer."
            )
        if max(ids) >= self.model.vocab:
            raise InputError(f"The prompt has the token {max(ids)}, which the model lacks.")
        return ids

    def _choose_drafters(self, asked: Options) -> list[str | Drafter]:
        if asked.exit_layer not in ("auto", self.exit_layer):
            offer = f"its head exits at layer {self.exit_layer}" if self.pack else "it has no head"
            raise InputError(f"This model cannot use exit_layer {asked.exit_layer!r}: {offer}.")
        chosen: list[str | Drafter] = []
        for drafter in as_list(self.drafters if asked.drafters is None else asked.drafters):
            if drafter == "head" and not self.pack:
                name = self.model.checkpoint.name
                raise InputError(f"This model has no exit head. `dssd train {name}` makes one.")
            if drafter not in self.drafters and not isinstance(drafter, Drafter):
                offer = ", ".join(map(repr, self.drafters))
                raise InputError(f"{drafter!r} is not a drafter. Use {offer} or a Drafter object.")
            if drafter not in chosen:
                chosen.append(drafter)
        return chosen

    def _fit_context(self, asked: int | None) -> int:
        trained: int = self.model.checkpoint.config.max_position_embeddings
        fits = self.model.kernels.free_memory() // self.model.bytes_per_slot
        if asked is None:
            return min(trained, int(CACHE_SHARE * fits))
        if asked > min(trained, fits):
            limit = f"the model's {trained:,}" if asked > trained else f"the {fits:,} that fit"
            raise InputError(f"max_context is {asked:,} tokens, which is more than {limit}.")
        return asked

    def _new_workspace(self) -> tuple[Runner, dict[str, Drafter]]:
        runner = Runner(self.model, self.max_context, self.exit_layer or 0)
        own: dict[str, Drafter] = {"copy": CopyDrafter()}
        if self._head:
            own["head"] = HeadDrafter(self._head, runner)
        return runner, own

    @contextmanager
    def _lease(self, drafters: Sequence[str | Drafter]) -> Iterator[tuple[Runner, list[Drafter]]]:
        try:
            runner, own = self._idle.pop()
        except IndexError:
            runner, own = self._new_workspace()
        try:
            yield runner, [own[d] if isinstance(d, str) else d for d in drafters]
        finally:
            self._idle.append((runner, own))
