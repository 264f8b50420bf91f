"""Turns a prompt and its options into a request, or refuses them. That needs no weights."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dssd.decoding.model_files import ModelFiles
from dssd.decoding.options import Options, as_list
from dssd.drafters.custom import checked_sources
from dssd.drafters.head import fastest_exit
from dssd.drafters.protocol import SOURCES, Drafter
from dssd.errors import InputError, quoted
from dssd.records.parts import Inputs
from dssd.sampling import Sampler
from dssd.text.grammar import Grammars, json_rule
from dssd.text.messages import Prompt, as_messages, is_ids
from dssd.text.prompt import PromptEncoder, check_room
from dssd.text.token_labels import TokenLabels
from dssd.text.tools import CallForm, Tools


@dataclass(frozen=True)
class Request:
    prompt_ids: list[int]
    prediction_ids: list[int]
    max_new_tokens: int
    sampler: Sampler
    stops: Sequence[str]
    continues: bool  # the answer goes on with the prompt's last text
    drafters: Sequence[str | Drafter]
    pinned: Sequence[str | Drafter]  # those that are asked in every round, whether or not it pays
    possible_sources: tuple[str, ...]
    exit_layer: int | None  # None without the head
    compare: bool
    reuse_cache: bool
    inputs: Inputs
    ignore_eos: bool = False
    logprobs: int | None = None  # how many of the likeliest tokens go with each token's own
    grammar: str | None = None  # in llguidance's Lark
    tools: Tools | None = None
    call_form: CallForm | None = None
    owner: str | None = None  # it reuses only the caches of requests with the same one


class RequestBuilder:
    """Any thread may use it."""

    def __init__(self, files: ModelFiles, context: int) -> None:
        self._files, self._context, self._sources = files, context, files.drafters
        checkpoint, head = files.checkpoint, files.head
        self._defaults, self._vocabulary = files.sampling, checkpoint.config.vocab_size
        self._encoder = PromptEncoder(checkpoint.tokenizer, context)
        self.reserved = tuple(self._encoder.reserved.aliases)
        self.labels = TokenLabels(checkpoint.tokenizer, frozenset(self.reserved))
        self.grammars = Grammars(checkpoint.tokenizer, self._vocabulary, checkpoint.end_ids)
        self.drafters = tuple(self._sources)
        self.exit_layers = tuple(sorted(head.exits)) if head else ()
        self.exit_layer = fastest_exit(head, checkpoint.config.num_hidden_layers) if head else None

    def build(self, prompt: Prompt | list[int], options: Mapping[str, Any]) -> Request:
        asked = Options.parse(options)
        tools = Tools.parse(asked.tools, asked.tool_choice, bool(asked.parallel_tool_calls))
        call_form = tools.call_form(self._files.checkpoint.tokenizer) if tools else None
        drafters, exit_layer = self._choose_drafters(asked), self._choose_exit(asked)
        # What the caller singles out is there to be studied.
        pinned = list(drafters) if len(drafters) == 1 else ["head"] * (asked.exit_layer != "auto")
        ids, prediction = self._encode(prompt, asked, tools), self._encode_prediction(asked)
        grammar = self._compile(asked, tools)
        if grammar and (asked.drafters is None or "grammar" in as_list(asked.drafters)):
            drafters.append("grammar")
        known = SOURCES | self._sources
        sources = (
            source
            for each in drafters
            for source in (known[each] if isinstance(each, str) else checked_sources(each))
        )
        sampler = replace(asked.sampler(self._defaults), prompt_length=len(ids))
        continued = self._encoder.is_continued(asked.chat_template_kwargs)
        return Request(
            ids,
            prediction,
            asked.max_new_tokens or self._context,
            sampler,
            asked.stop,
            bool(continued or asked.raw or is_ids(prompt)),
            drafters,
            pinned,
            possible_sources=tuple(dict.fromkeys([*sources, "model"])),
            exit_layer=exit_layer if "head" in drafters else None,
            compare=bool(asked.compare),
            reuse_cache=bool(asked.reuse_cache),
            inputs=self._describe(prompt, ids, prediction, asked, sampler),
            ignore_eos=bool(asked.ignore_eos),
            logprobs=asked.logprobs,
            grammar=grammar,
            tools=tools,
            call_form=call_form,
        )

    def nearest(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Without the drafters that the model lacks, and with its nearest exit layer."""
        offered = *self.drafters, "grammar"
        fitted = {**options, "drafters": [name for name in options["drafters"] if name in offered]}
        if isinstance(wanted := options["exit_layer"], int):
            layers = sorted(self.exit_layers, key=lambda layer: abs(layer - wanted))
            fitted["exit_layer"] = layers[0] if layers else "auto"
        return fitted

    def _compile(self, asked: Options, tools: Tools | None) -> str | None:
        grammar = tools.grammar() if tools and tools.required else None
        if asked.json_schema is not None and not grammar:
            if tools and tools.may_call:
                raise InputError(
                    "A json_schema leaves no room to call tools. Set tool_choice to 'none' or "
                    "'required', or leave one of them out."
                )
            grammar = f"start: {json_rule(asked.json_schema)}"
        if grammar:
            if asked.ignore_eos:
                raise InputError("ignore_eos cannot be used with a schema, which ends the answer.")
            self.grammars.constraint(grammar).allowed(())  # so that it is refused now
        return grammar

    def _describe(
        self, prompt: Any, ids: list[int], prediction: list[int], asked: Options, sampler: Sampler
    ) -> Inputs:
        turns = [] if is_ids(prompt) else as_messages(prompt)
        messages = tuple((message["role"], message["content"]) for message in turns)
        limits: dict[str, Any] = {"max_new_tokens": asked.max_new_tokens, "stop": asked.stop}
        if asked.json_schema is not None:
            limits["json_schema"] = json.dumps(asked.json_schema, ensure_ascii=False)
        return Inputs(
            messages,
            tuple(map(self.labels.token, ids)),
            tuple(map(self.labels.token, prediction)),
            self.labels.dropped("".join(content for _, content in messages)),
            tuple((sampler.settings() | limits).items()),
        )

    def _encode(self, prompt: Any, asked: Options, tools: Tools | None) -> list[int]:
        arguments = dict(asked.chat_template_kwargs or {})
        if is_ids(prompt) and (arguments or tools):
            raise InputError("A prompt of ids has no template, so it takes no tools or arguments.")
        if tools and self._encoder.knows_tools(arguments | {"tools": tools.listed}):
            arguments["tools"] = tools.listed
        elif tools:
            turns = tools.written_into(as_messages(prompt))
            prompt = turns[0]["content"] if isinstance(prompt, str) else turns
        if is_ids(prompt):
            check_room(len(ids := list(prompt)), self._context)
        else:
            ids = self._encoder.encode(prompt, arguments, asked.reserved, bool(asked.raw))
        if not ids:
            raise InputError("The model's tokenizer makes no tokens of this prompt.")
        if (lacked := next((n for n in ids if not 0 <= n < self._vocabulary), None)) is not None:
            raise InputError(f"The prompt has the token {quoted(lacked)}, which the model lacks.")
        return ids

    def _encode_prediction(self, asked: Options) -> list[int]:
        ids = self._encoder.encode_prediction(asked.prediction) if asked.prediction else []
        if len(ids) > self._context:
            raise InputError(
                f"The prediction has {len(ids):,} tokens, which is more than the context of "
                f"{self._context:,}."
            )
        return [token for token in ids if token < self._vocabulary]

    def _choose_exit(self, asked: Options) -> int | None:
        if asked.exit_layer == "auto":
            return self.exit_layer
        if isinstance(asked.exit_layer, bool) or asked.exit_layer not in self.exit_layers:
            layers = ", ".join(map(str, self.exit_layers))
            offer = f"its head can exit at {layers}" if self.exit_layers else "it has no head"
            raise InputError(
                f"This model cannot use exit_layer {quoted(asked.exit_layer)}: {offer}."
            )
        return int(asked.exit_layer)

    def _choose_drafters(self, asked: Options) -> list[str | Drafter]:
        chosen: list[str | Drafter] = []
        for drafter in as_list(self.drafters if asked.drafters is None else asked.drafters):
            if drafter == "grammar":  # which joins only where there is a schema
                continue
            if drafter == "head" and not self._files.checkpoint.family:
                raise InputError("A model that runs through transformers has no exit head.")
            if drafter in ("head", "phrase") and drafter not in self.drafters:
                part = "exit head" if drafter == "head" else "phrase table"
                name = self._files.checkpoint.name
                raise InputError(f"This model has no {part}. `dssd train {name}` makes one.")
            if drafter == "draft" and not self._files.draft:
                raise InputError("This model was loaded without a draft model.")
            if drafter not in self.drafters and not hasattr(drafter, "propose"):
                offer = ", ".join(map(repr, self.drafters))
                raise InputError(
                    f"{quoted(drafter)} is not a drafter. Use {offer} or a Drafter object."
                )
            if drafter not in chosen:
                chosen.append(drafter)
        return chosen
