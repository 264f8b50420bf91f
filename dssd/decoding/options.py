"""A request's options, checked before any work is done."""

import math
import secrets
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, StrictBool, ValidationError, field_validator

from dssd.errors import InputError, describe_number, quoted
from dssd.sampling import Sampler
from dssd.text.grammar import read_schema
from dssd.text.messages import check_unicode

MAX_STOPS, LONGEST_STOP = 256, 1000
MOST_BITS = 256  # of a whole number, such as a seed
# The sampling settings that a checkpoint may choose, each with the value that turns it off.
OFF = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}

type Switch = StrictBool | Literal[0, 1] | None


def _number(default: float | None, kind: type[float], least: float, most: float = math.inf) -> Any:
    about, highest = describe_number(kind, least, most), None if most == math.inf else most
    return Field(default, strict=True, ge=least, le=highest, description=about)


class Options(BaseModel):
    """A field's description finishes the sentence "It must be ...". Those of any type depend
    on the model or on each other, so the engine checks them further."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    max_new_tokens: int | None = _number(256, int, least=1)
    temperature: float = _number(0.0, float, least=0, most=100)
    top_k: int | None = _number(None, int, least=0)
    top_p: float | None = _number(None, float, least=0, most=1)
    min_p: float | None = _number(None, float, least=0, most=1)
    repetition_penalty: float | None = _number(None, float, least=0.01, most=100)
    frequency_penalty: float = _number(0.0, float, least=-2, most=2)
    presence_penalty: float = _number(0.0, float, least=-2, most=2)
    seed: int | None = _number(None, int, least=0)
    stop: list[Any] = Field(
        default=[],
        max_length=MAX_STOPS,
        description=f"a string, or up to {MAX_STOPS}, each of 1 to {LONGEST_STOP:,} characters",
    )
    chat_template_kwargs: Mapping[str, Any] | None = Field(None, description="a mapping by name")
    prediction: Any = Field(None, description="text")
    ignore_eos: Switch = Field(False, description="True or False")
    logprobs: int | None = _number(None, int, least=0, most=20)
    json_schema: Any = None
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: Switch = Field(True, description="True or False")
    raw: Switch = Field(False, description="True or False")
    exit_layer: Any = "auto"
    drafters: Any = None
    compare: Switch = Field(False, description="True or False")
    reserved: Any = "ignore"
    reuse_cache: Switch = Field(True, description="True or False")

    @field_validator("*", mode="before")
    @classmethod
    def _as_built_in_number(cls, value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, int) and value.bit_length() > MOST_BITS:
            raise ValueError(f"{quoted(value)}, as the limit is {MOST_BITS}")
        return float(value) if isinstance(value, Real) and not isinstance(value, int) else value

    @field_validator("logprobs", mode="before")
    @classmethod
    def _as_count(cls, value: Any) -> Any:
        return (0 if value else None) if isinstance(value, bool) else value

    @field_validator("json_schema")
    @classmethod
    def _as_schema(cls, value: Any) -> dict[str, Any] | None:
        return None if value is None else read_schema(value)

    # pydantic's own strings cannot hold broken Unicode, which deserves a message of its own.
    @field_validator("stop", mode="before")
    @classmethod
    def _as_strings(cls, value: Any) -> list[str]:
        stops = as_list(value)
        if not all(isinstance(stop, str) and 0 < len(stop) <= LONGEST_STOP for stop in stops):
            raise ValueError(quoted(value))
        return stops

    @field_validator("prediction")
    @classmethod
    def _as_text(cls, value: Any) -> str | None:
        if not isinstance(value, str | None):
            raise ValueError(quoted(value))
        return value

    @staticmethod
    def parse(given: Mapping[str, Any]) -> "Options":
        known = Options.model_fields
        for name in given:
            if name not in known:
                offer = ", ".join(known)
                raise InputError(f"There is no option {quoted(name)}. There are: {offer}.")
        try:
            options = Options(**given)
        except ValidationError as error:
            fault = error.errors()[0]
            name = str(fault["loc"][0])
            wanted = known[name].description or "something else"
            found = fault.get("ctx", {}).get("error") or quoted(given[name])
            if isinstance(found, InputError):
                raise found from None
            raise InputError(f"{name} must be {wanted}, not {found}.", name) from None
        check_unicode("stop string", "".join(options.stop))
        return options

    @staticmethod
    def of_checkpoint(settings: Mapping[str, Any], file: str) -> "Options":
        """The sampling settings in a checkpoint's file, where a negative top_k means none."""
        chosen = {name: settings.get(name) for name in OFF}
        if isinstance(chosen["top_k"], int):
            chosen["top_k"] = max(chosen["top_k"], 0)
        try:
            return Options.parse(chosen)
        except InputError as error:
            raise InputError(f"In {file}, {error}") from error

    def sampler(self, defaults: "Options") -> Sampler:
        """What is unset comes from the checkpoint's `defaults`, and is otherwise off."""
        layers = OFF, vars(defaults), vars(self)
        chosen: dict[str, Any] = {
            name: each[name] for each in layers for name in OFF if each[name] is not None
        }
        seed = secrets.randbelow(2**31) if self.seed is None else self.seed
        chosen |= {name: vars(self)[name] for name in ("frequency_penalty", "presence_penalty")}
        return Sampler(self.temperature, seed=seed, **chosen)


def as_list(value: Any) -> list[Any]:
    """One thing may stand for a list of one, and None for an empty list."""
    if isinstance(value, Iterable) and not isinstance(value, str):
        return list(value)
    return [] if value is None else [value]
