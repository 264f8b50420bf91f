"""A request's options, checked before any work is done."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from dssd.drafters.protocol import Drafter
from dssd.errors import InputError, check_number
from dssd.sampling import Sampler
from dssd.text.prompt import check_unicode
from dssd.text.reserved import Policy

MAX_STOPS, LONGEST_STOP = 256, 1000


@dataclass(frozen=True)
class Options:
    max_new_tokens: int = 256
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    prediction: str | None = None
    exit_layer: int | str = "auto"
    drafters: str | Sequence[str | Drafter] | None = None
    compare: bool = False
    reserved: Policy = "ignore"
    reuse_cache: bool = True

    @staticmethod
    def names() -> list[str]:
        return [field.name for field in fields(Options)]

    @staticmethod
    def parse(given: Mapping[str, Any]) -> "Options":
        known = Options.names()
        for name in given:
            if name not in known:
                raise InputError(f"There is no option {name!r}. There are: {', '.join(known)}.")
        options = Options(**given)
        check_number("max_new_tokens", options.max_new_tokens, int, least=1)
        if not all(isinstance(stop, str) and stop for stop in options.stops):
            raise InputError(f"stop must hold strings that are not empty, not {options.stop!r}.")
        check_unicode("stop string", "".join(options.stops))
        if len(options.stops) > MAX_STOPS or any(len(s) > LONGEST_STOP for s in options.stops):
            raise InputError(
                f"stop takes up to {MAX_STOPS} strings of {LONGEST_STOP:,} characters."
            )
        for name in ("compare", "reuse_cache"):
            if vars(options)[name] not in (True, False, None):
                raise InputError(f"{name} must be True or False, not {vars(options)[name]!r}.")
        if not isinstance(options.chat_template_kwargs, Mapping | None):
            raise InputError("chat_template_kwargs must be a mapping.")
        if not isinstance(options.prediction, str | None):
            raise InputError(f"prediction must be text, not {type(options.prediction).__name__}.")
        return options

    @property
    def stops(self) -> list[str]:
        return as_list(self.stop)

    def sampler(self, checkpoint_settings: Mapping[str, Any]) -> Sampler:
        """What is unset comes from the checkpoint's generation settings, and is otherwise off."""

        def setting(name: str, off: float) -> Any:
            choices = getattr(self, name), checkpoint_settings.get(name), off
            return next(choice for choice in choices if choice is not None)

        top_k, top_p, penalty = (
            setting("top_k", 0),
            setting("top_p", 1),
            setting("repetition_penalty", 1),
        )
        seed = secrets.randbelow(2**31) if self.seed is None else self.seed
        check_number("temperature", self.temperature, float, least=0, most=100)
        check_number("top_k", top_k, int, least=0)
        check_number("top_p", top_p, float, least=0, most=1)
        check_number("repetition_penalty", penalty, float, least=0.01, most=100)
        check_number("seed", seed, int, least=0)
        return Sampler(float(self.temperature), int(top_k), float(top_p), float(penalty), int(seed))


def as_list(value: Any) -> list[Any]:
    """One thing may stand for a list of one, and None for an empty list."""
    if isinstance(value, Iterable) and not isinstance(value, str):
        return list(value)
    return [] if value is None else [value]
