"""Holds an answer to a JSON schema, with llguidance.

At each point of an answer, a mask says which tokens can still lead to a valid one. The model picks
among those alone. Where the mask has one token, that is known before the model has run:

    so far              allowed
    {"                  name                   the schema's first key
    {"name": "          nearly anything
    {"name": "Ada",     ␣"                     and then the next key
"""

import json
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dssd.errors import InputError, first_line, quoted
from dssd.records.generation import shared_length
from dssd.text.messages import check_size, check_unicode

MAX_CHARACTERS = 100_000
# One space after each comma and colon, and no other: a model cannot then lose itself in blanks.
SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_COMBINING = {"allOf", "anyOf", "oneOf", "$ref"}
_OPEN = {"additionalProperties", "patternProperties", "unevaluatedProperties", "minProperties"}


def read_schema(given: Any, name: str = "json_schema") -> dict[str, Any]:
    """From a mapping, or from its JSON."""
    check_size(name, given, MAX_CHARACTERS)
    try:
        text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        schema = json.loads(text)
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"The {name} is not valid JSON: {first_line(error)}.") from error
    if not isinstance(schema, dict):
        raise InputError(f"The {name} must be a JSON object, not {quoted(schema)}.")
    check_size(name, schema, MAX_CHARACTERS)
    check_unicode(name, json.dumps(schema, ensure_ascii=False))
    return schema


def _closed(schema: Any) -> Any:
    """An object that lists its properties gets no others, unless it asks for them. That only
    narrows a schema, but parts that are combined could then contradict each other."""
    if not isinstance(schema, dict) or ("properties" in schema and _COMBINING & schema.keys()):
        return schema
    closed = dict(schema)
    for key, part in schema.items():
        if key in ("properties", "$defs", "definitions") and isinstance(part, dict):
            closed[key] = {name: _closed(each) for name, each in part.items()}
        elif key in ("items", "prefixItems", "anyOf", "additionalProperties"):
            closed[key] = list(map(_closed, part)) if isinstance(part, list) else _closed(part)
    listed, required = schema.get("properties", {}), schema.get("required", [])
    sound = listed and isinstance(listed, dict) and isinstance(required, list)
    if sound and _OPEN.isdisjoint(schema) and all(str(name) in listed for name in required):
        closed["additionalProperties"] = False
    return closed


def json_rule(schema: Mapping[str, Any]) -> str:
    """As the right-hand side of a rule in llguidance's Lark."""
    narrowed = schema if '"allOf"' in json.dumps(schema) else _closed(schema)
    return f"%json {json.dumps({**narrowed, 'x-guidance': SPACING})}"


class Constraint:
    """One run's way through a grammar. Any answer may be asked about, best a near one."""

    def __init__(self, matcher: Any, tokenizer: Any, vocabulary: int) -> None:
        self._matcher, self._tokenizer, self._vocabulary = matcher, tokenizer, vocabulary
        self.end_ids = frozenset(tokenizer.eos_tokens)
        self._consumed: tuple[int, ...] = ()
        self._masks: dict[tuple[int, ...], NDArray[np.bool_]] = {}

    def allowed(self, answer: Sequence[int]) -> NDArray[np.bool_]:
        """[vocabulary]: the tokens that may follow."""
        if (key := tuple(answer)) not in self._masks:
            if len(self._masks) > 256:
                self._masks.clear()
            bits = np.frombuffer(self._after(key).compute_bitmask(), np.uint8)
            if self._matcher.is_error():
                cause = self._matcher.get_error().partition("\n")[0]
                raise InputError(f"The schema is too complex to follow: {cause}")
            self._masks[key] = np.unpackbits(bits, count=self._vocabulary, bitorder="little") > 0
        return self._masks[key]

    def forced_text(self, answer: Sequence[int]) -> list[int]:
        """What has to come next, in its usual tokens. The last may yet merge with what follows."""
        forced = self._after(tuple(answer)).compute_ff_bytes()
        return list(self._tokenizer.tokenize_bytes(forced)) if forced else []

    def _after(self, answer: tuple[int, ...]) -> Any:
        shared = shared_length(self._consumed, answer)
        self._matcher.rollback(len(self._consumed) - shared)
        self._matcher.consume_tokens(list(answer[shared:]))
        self._consumed = answer
        return self._matcher


class Grammars:
    """Compiles grammars for one model. Any thread may use it."""

    def __init__(self, tokenizer: Any, vocabulary: int, end_ids: Collection[int]) -> None:
        self._source, self._vocabulary, self._end_ids = tokenizer, vocabulary, sorted(end_ids)
        self._compiled = lru_cache(8)(self._compile)

    def constraint(self, lark: str) -> Constraint:
        return Constraint(self._compiled(lark).deep_copy(), self._tokenizer, self._vocabulary)

    def _compile(self, lark: str) -> Any:
        from llguidance import LLMatcher, LLParserLimits  # here, as GPU hosts may lack it

        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, lark, log_level=0, limits=limits)
        if matcher.is_error():
            cause = matcher.get_error().partition("\n")[0].partition("JSON schema: ")
            raise InputError(f"The schema cannot be used: {cause[2] or cause[0]}")
        return matcher

    @cached_property
    def _tokenizer(self) -> Any:
        from llguidance.hf import from_tokenizer

        if not self._end_ids:
            raise InputError("A schema needs an end token, and this model has none.")
        try:
            return from_tokenizer(
                self._source, max(self._vocabulary, len(self._source)), self._end_ids
            )
        except ValueError as error:
            cause = first_line(error)
            raise InputError(f"This model's tokenizer cannot follow a schema: {cause}") from error
