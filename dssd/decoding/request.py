"""Turns a prompt and its options into a request, or refuses them. That needs no weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dssd.decoding.model_files import ModelFiles
from dssd.decoding.options import Options, as_list
from dssd.drafters.custom import checked_sources
from dssd.drafters.head import fastest_exit
from dssd.drafters.protocol import Drafter
from dssd.errors import InputError, quoted
from dssd.records.parts import Inputs
from dssd.sampling import Sampler
from dssd.text.messages import Prompt, as_messages
from dssd.text.prompt import PromptEncoder
from dssd.text.token_labels import TokenLabels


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


class RequestBuilder:
    """Any thread may use it."""

    def __init__(self, files: ModelFiles, context: int) -> None:
        self._files, self._context, self._sources = files, context, files.drafters
        checkpoint, head = files.checkpoint, files.head
        self._defaults, self._vocabulary = files.sampling, checkpoint.config.vocab_size
        self._encoder = PromptEncoder(checkpoint.tokenizer, context)
        self.reserved = tuple(self._encoder.reserved.aliases)
        self.labels = TokenLabels(checkpoint.tokenizer, frozenset(self.reserved))
        self.drafters = tuple(self._sources)
        self.exit_layers = tuple(sorted(head.exits)) if head else ()
        self.exit_layer = fastest_exit(head, checkpoint.config.num_hidden_layers) if head else None

    def build(self, prompt: Prompt, options: Mapping[str, Any]) -> Request:
        asked = Options.parse(options)
        sampler = asked.sampler(self._defaults)
        drafters, exit_layer = self._choose_drafters(asked), self._choose_exit(asked)
        sources = (
            source
            for each in drafters
            for source in (self._sources[each] if isinstance(each, str) else checked_sources(each))
        )
        ids, prediction = self._encode(prompt, asked), self._encode_prediction(asked)
        return Request(
            ids,
            prediction,
            asked.max_new_tokens,
            sampler,
            asked.stop,
            self._encoder.is_continued(asked.chat_template_kwargs),
            drafters,
            # What the caller singles out is there to be studied.
            pinned=drafters if len(drafters) == 1 else ["head"] * (asked.exit_layer != "auto"),
            possible_sources=tuple(dict.fromkeys([*sources, "model"])),
            exit_layer=exit_layer if "head" in drafters else None,
            compare=bool(asked.compare),
            reuse_cache=bool(asked.reuse_cache),
            inputs=self._describe(prompt, ids, prediction, asked, sampler),
        )

    def nearest(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Without the drafters that the model lacks, and with its nearest exit layer."""
        fitted = {**options, "drafters": [n for n in options["drafters"] if n in self.drafters]}
        if isinstance(wanted := options["exit_layer"], int):
            layers = sorted(self.exit_layers, key=lambda layer: abs(layer - wanted))
            fitted["exit_layer"] = layers[0] if layers else "auto"
        return fitted

    def _describe(
        self,
        prompt: Prompt,
        ids: list[int],
        prediction: list[int],
        asked: Options,
        sampler: Sampler,
    ) -> Inputs:
        messages = tuple((message["role"], message["content"]) for message in as_messages(prompt))
        limits: dict[str, Any] = {"max_new_tokens": asked.max_new_tokens, "stop": asked.stop}
        return Inputs(
            messages,
            tuple(map(self.labels.token, ids)),
            tuple(map(self.labels.token, prediction)),
            self.labels.dropped("".join(content for _, content in messages)),
            tuple((vars(sampler) | limits).items()),
        )

    def _encode(self, prompt: Prompt, asked: Options) -> list[int]:
        ids = self._encoder.encode(prompt, asked.chat_template_kwargs, asked.reserved)
        if not ids:
            raise InputError("The model's tokenizer makes no tokens of this prompt.")
        if max(ids) >= self._vocabulary:
            raise InputError(f"The prompt has the token {max(ids)}, which the model lacks.")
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
