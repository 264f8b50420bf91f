"""The public face of the engine: load a model, then stream or generate."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from dssd.compiling import compiling
from dssd.decode import warm_up
from dssd.drafters.costs import CostTracker, measure_costs, remembered_costs
from dssd.drafters.head import fastest_exit
from dssd.drafters.kit import SOURCES, Kit
from dssd.drafters.panel import Panel
from dssd.drafters.planner import Planner
from dssd.drafters.protocol import Drafter
from dssd.errors import InputError, check_number, quoted
from dssd.generation import Generation
from dssd.kernels import choose_kernels, describe, enough_gpu_memory
from dssd.kernels.protocol import Kernels
from dssd.loading import Location, ModelFiles
from dssd.model.runner import Runner
from dssd.model.transformer import Model
from dssd.options import Options, as_list
from dssd.progress import Progress, silent
from dssd.records import Inputs
from dssd.sampling import Sampler
from dssd.stream import Request, Stream
from dssd.text.messages import Prompt, as_messages
from dssd.text.prompt import PromptEncoder
from dssd.text.speller import Speller


class Engine:
    @enough_gpu_memory("load this model")
    def __init__(
        self,
        files: ModelFiles,
        kernels: Kernels,
        max_context: int,
        progress: Progress = silent,
        remember_costs: bool = False,
    ) -> None:
        self.model = model = Model(files.checkpoint, kernels, progress)
        self.draft_model = (
            Model(files.draft, kernels, progress, quantized=True) if files.draft else None
        )
        self.pack = pack = files.pack
        self.tokenizer = model.checkpoint.tokenizer
        self.exit_layers = tuple(sorted(pack.exits)) if pack else ()
        self.exit_layer = fastest_exit(pack, model.depth) if pack else None
        self.max_context, self.memory = max_context, files.memory(max_context)
        self._encoder = PromptEncoder(self.tokenizer, max_context)
        self.reserved = tuple(self._encoder.reserved.aliases)
        self._speller = Speller(self.tokenizer, frozenset(self.reserved))
        self._kit = Kit(model, pack, self.draft_model, max_context)
        self.drafters = self._kit.names
        self.setup = replace(
            describe(kernels),
            model=model.checkpoint.label,
            drafters=self.drafters,
            draft_model=files.draft.label if files.draft else None,
        )

        with (
            compiling(progress),
            self._kit.lease(self.drafters, self.exit_layer) as (runner, drafters),
        ):
            measured = remembered_costs(runner) if remember_costs else measure_costs(runner)
            self.costs = CostTracker(measured)
            warm_up(runner, Planner(self._panel(drafters), self.costs, pinned=drafters))

    @classmethod
    def load(
        cls,
        model: Location,
        *,
        device: str = "auto",
        kernels: str = "auto",
        draft_model: Location | Literal[False] | None = None,
        pack: Location | None = None,
        max_context: int | None = None,
        max_memory: int | None = None,
        remember_costs: bool = False,
        progress: Progress = silent,
    ) -> "Engine":
        """Load a Hub id or a folder, with the pack that was made for it if there is one."""
        if max_context is not None:
            check_number("max_context", max_context, int, least=2)
        if max_memory is not None:
            check_number("max_memory", max_memory, int, least=1)
        with enough_gpu_memory("load this model"):
            chosen = choose_kernels(device, kernels)
        memory = chosen.memory().within(max_memory)
        files = ModelFiles.find(model, draft_model, pack, memory=memory.free, progress=progress)
        return cls(files, chosen, files.fit_context(max_context, memory), progress, remember_costs)

    def generate(self, prompt: Prompt, **options: Any) -> Generation:
        """Answer a prompt. docs/python.md lists the options."""
        stream = self.stream(prompt, **options)
        deque(stream, maxlen=0)
        assert stream.generation is not None
        return stream.generation

    def stream(self, prompt: Prompt, **options: Any) -> Stream:
        """Answer round by round. Bad input is refused here, before the first round."""
        asked = Options.parse(options)
        sampler = asked.sampler(self.model.checkpoint.sampling)
        drafters, exit_layer = self._choose_drafters(asked), self._choose_exit(asked)
        sources = [
            source
            for drafter in drafters
            for source in (SOURCES[drafter] if isinstance(drafter, str) else drafter.sources)
        ]
        ids, prediction = self._encode(prompt, asked), self._encode_prediction(asked)
        request = Request(
            ids,
            asked.max_new_tokens,
            self.max_context,
            sampler,
            asked.stop,
            bool(asked.compare),
            possible_sources=tuple(dict.fromkeys([*sources, "model"])),
            exit_layer=exit_layer if "head" in drafters else None,
            inputs=self._describe(prompt, ids, prediction, asked, sampler),
            setup=replace(self.setup, pass_seconds=tuple(self.costs.by_rows(len(ids)))),
            continues=self._encoder.is_continued(asked.chat_template_kwargs),
            private=bool(self.pack and self.pack.private),
        )
        # What the caller singles out is there to be studied, so it runs even when it does not pay.
        pinned = drafters if len(drafters) == 1 else ["head"] * (asked.exit_layer != "auto")
        reuse = ids if asked.reuse_cache else ()
        lease = partial(self._lease, drafters, pinned, exit_layer, prediction, reuse)
        return Stream(request, lease, self.costs, self._speller)

    def _describe(
        self,
        prompt: Prompt,
        ids: list[int],
        prediction: list[int],
        asked: Options,
        sampler: Sampler,
    ) -> Inputs:
        messages = tuple((message["role"], message["content"]) for message in as_messages(prompt))
        limits: dict[str, Any] = {"max_new_tokens": int(asked.max_new_tokens), "stop": asked.stop}
        return Inputs(
            messages,
            tuple(map(self._speller.token, ids)),
            tuple(map(self._speller.token, prediction)),
            self._speller.dropped("".join(content for _, content in messages)),
            tuple((vars(sampler) | limits).items()),
        )

    def _encode(self, prompt: Prompt, asked: Options) -> list[int]:
        ids = self._encoder.encode(prompt, asked.chat_template_kwargs, asked.reserved)
        if not ids:
            raise InputError("The model's tokenizer makes no tokens of this prompt.")
        if max(ids) >= self.model.vocab:
            raise InputError(f"The prompt has the token {max(ids)}, which the model lacks.")
        return ids

    def _encode_prediction(self, asked: Options) -> list[int]:
        ids = self._encoder.encode_prediction(asked.prediction) if asked.prediction else []
        if len(ids) > self.max_context:
            raise InputError(
                f"The prediction has {len(ids):,} tokens, which is more than the context of "
                f"{self.max_context:,}."
            )
        return [token for token in ids if token < self.model.vocab]

    def _choose_exit(self, asked: Options) -> int | None:
        if asked.exit_layer == "auto":
            return self.exit_layer
        if isinstance(asked.exit_layer, bool) or asked.exit_layer not in self.exit_layers:
            layers = ", ".join(map(str, self.exit_layers))
            offer = f"its head can exit at {layers}" if self.pack else "it has no head"
            raise InputError(
                f"This model cannot use exit_layer {quoted(asked.exit_layer)}: {offer}."
            )
        return int(asked.exit_layer)

    def _choose_drafters(self, asked: Options) -> list[str | Drafter]:
        chosen: list[str | Drafter] = []
        for drafter in as_list(self.drafters if asked.drafters is None else asked.drafters):
            if drafter in ("head", "phrase") and drafter not in self.drafters:
                part = "exit head" if drafter == "head" else "phrase table"
                name = self.model.checkpoint.name
                raise InputError(f"This model has no {part}. `dssd train {name}` makes one.")
            if drafter == "draft" and not self.draft_model:
                raise InputError("This model was loaded without a draft model.")
            if drafter not in self.drafters and not isinstance(drafter, Drafter):
                offer = ", ".join(map(repr, self.drafters))
                raise InputError(
                    f"{quoted(drafter)} is not a drafter. Use {offer} or a Drafter object."
                )
            if drafter not in chosen:
                chosen.append(drafter)
        return chosen

    @contextmanager
    def _lease(
        self,
        chosen: Sequence[str | Drafter],
        pinned: Sequence[str | Drafter],
        exit_layer: int | None,
        prediction: Sequence[int],
        reuse: Sequence[int],
    ) -> Iterator[tuple[Runner, Planner]]:
        lease = self._kit.lease(chosen, exit_layer, prediction, reuse)
        with enough_gpu_memory("answer this request"), lease as (runner, drafters):
            always = [built for name, built in zip(chosen, drafters, strict=True) if name in pinned]
            yield runner, Planner(self._panel(drafters), self.costs, always)

    def _panel(self, drafters: Sequence[Drafter]) -> Panel:
        return Panel(drafters, self.pack.judge if self.pack else None, self.model.vocab)
