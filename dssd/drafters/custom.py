"""A user's own drafter: how it is named on a command line, and the checks that it runs behind."""

import pkgutil
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import Any

from dssd.drafters.protocol import SOURCES, Draft, Drafter, Observes, Verified
from dssd.drafters.tree import Node
from dssd.errors import InputError, first_line, quoted
from dssd.sampling import Sampler

PARTS = ("sources", "costly", "start", "propose", "commit")
BUILT_IN_SOURCES = {source for sources in SOURCES.values() for source in sources}


def _call(drafter: str, what: str, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        place = f" ({Path(last.filename).name}, line {last.lineno})"
        cause = f"{type(error).__name__}: {first_line(error)}"
        outside = last.filename != __file__ and not last.filename.startswith("<frozen")
        raise InputError(
            f"The drafter {drafter} failed in {what}: {cause}{place * outside}"
        ) from error


def checked_sources(drafter: Any) -> tuple[str, ...]:
    """Of a drafter that has all its parts."""
    name = type(drafter).__name__
    needed = (*PARTS, *["observe"] * bool(getattr(drafter, "observes", None)))
    if missing := [part for part in needed if not hasattr(drafter, part)]:
        raise InputError(f"The drafter {name} lacks {', '.join(missing)}.")
    sources = tuple(drafter.sources) if isinstance(drafter.sources, list | tuple) else ()
    if not (sources and all(isinstance(each, str) and each != "model" for each in sources)):
        raise InputError(
            f"The drafter {name} needs a tuple of names other than 'model' as its sources, "
            f"not {quoted(drafter.sources)}."
        )
    return sources


@dataclass(frozen=True)
class DrafterClass:
    """One that an engine offers beside its own, under the name of its first source."""

    sources: tuple[str, ...]
    make: Callable[[], Drafter]

    @staticmethod
    def load(named: str | Callable[[], Drafter]) -> "DrafterClass":
        """From `module:Class`, `file.py:Class` or the class itself."""
        label = named if isinstance(named, str) else getattr(named, "__name__", quoted(named))
        found = _import(named) if isinstance(named, str) else named
        spare = [_call(label, "its constructor", found)]  # made to be checked, and then used first
        return DrafterClass(
            checked_sources(spare[0]),
            lambda: spare.pop() if spare else _call(label, "its constructor", found),
        )


def load_drafters(named: Sequence[str | Callable[[], Drafter]]) -> dict[str, DrafterClass]:
    """By the names that requests choose them with."""
    found: dict[str, DrafterClass] = {}
    for each in map(DrafterClass.load, [named] if isinstance(named, str) else named):
        taken = {*BUILT_IN_SOURCES, *(name for other in found.values() for name in other.sources)}
        if clash := taken.intersection(each.sources):
            raise InputError(f"Another drafter has the source {min(clash)!r}. Choose another name.")
        found[each.sources[0]] = each
    return found


def _import(named: str) -> Any:
    module, _, attribute = named.rpartition(":")
    if not (module and attribute):
        raise InputError(f"Name a drafter as module:Class, not {quoted(named)}.")
    folder = Path.cwd()
    if module.endswith(".py"):
        folder, module = Path(module).expanduser().resolve().parent, Path(module).stem
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    return _call(named, "its import", pkgutil.resolve_name, f"{module}:{attribute}")


class CheckedDrafter:
    """A mistake becomes an error that names the drafter, and never reaches the kernels."""

    def __init__(self, drafter: Drafter, vocabulary: int, depth: int) -> None:
        self._drafter, self._name, self._vocabulary = drafter, type(drafter).__name__, vocabulary
        self.sources, self.costly = checked_sources(drafter), bool(drafter.costly)
        self._asked: Observes | None = getattr(drafter, "observes", None)
        self.observes = self._asked and self._resolve(self._asked, depth)

    def start(self, prompt_ids: Sequence[int], sampler: Sampler) -> None:
        _call(self._name, "start", self._drafter.start, list(prompt_ids), sampler)

    def commit(self, ids: Sequence[int]) -> None:
        _call(self._name, "commit", self._drafter.commit, ids)

    def observe(self, verified: Verified) -> None:
        """`verified` has what any drafter asked for. This one gets its own part."""
        assert self._asked and self.observes
        layers = zip(self._asked.layers, self.observes.layers, strict=True)
        own = replace(
            verified,
            top_ids=verified.top_ids[:, : self.observes.top_logits],
            top_logits=verified.top_logits[:, : self.observes.top_logits],
            states={asked: verified.states[layer] for asked, layer in layers},
        )
        _call(self._name, "observe", self._drafter.observe, own)  # type: ignore[attr-defined]

    def propose(self, nodes: Sequence[Node]) -> list[list[Draft]]:
        def proposals() -> Any:
            given: Any = self._drafter.propose(nodes)
            return list(given) if isinstance(given, Iterator) else given

        lists = _call(self._name, "propose", proposals)
        if not (isinstance(lists, list | tuple) and len(lists) == len(nodes)):
            raise self._mistake(
                f"returned {quoted(lists)}, not a list for each of {len(nodes)} nodes"
            )
        for drafts in lists:
            if isinstance(drafts, Draft) or not isinstance(drafts, list | tuple):
                raise self._mistake(f"returned {quoted(drafts)} for a node, not a list of drafts")
        return [[self._checked(draft) for draft in drafts] for drafts in lists]

    def _checked(self, draft: Any) -> Draft:
        if not isinstance(draft, Draft):
            raise self._mistake(f"proposed {quoted(draft)}, which is not a Draft")
        parts: tuple[Any, ...] = draft  # which may be NumPy's or PyTorch's numbers
        token, probability, source = (x.item() if getattr(x, "ndim", 1) == 0 else x for x in parts)
        if type(token) is not int or not 0 <= token < self._vocabulary:
            last = self._vocabulary - 1
            raise self._mistake(f"proposed the token {quoted(token)}, and ids run from 0 to {last}")
        if not (isinstance(probability, int | float) and 0 <= probability <= 1):
            raise self._mistake(f"gave the probability {quoted(probability)}, not one from 0 to 1")
        if source not in self.sources:
            raise self._mistake(f"gave the source {quoted(source)}, which its sources lack")
        return Draft(token, float(probability), source)

    def _resolve(self, asked: Any, depth: int) -> Observes:
        """With its layers counted from the start."""
        if not isinstance(asked, Observes) or not isinstance(asked.layers, list | tuple):
            raise self._mistake(f"observes {quoted(asked)}, not Observes(top_logits, layers)")
        if not (
            isinstance(asked.top_logits, Integral) and 0 <= asked.top_logits <= self._vocabulary
        ):
            raise self._mistake(f"observes {quoted(asked.top_logits)} of {self._vocabulary} logits")
        for layer in asked.layers:
            if not (isinstance(layer, Integral) and -depth - 1 <= layer <= depth):
                raise self._mistake(f"observes layer {quoted(layer)}, and the model has {depth}")
        return Observes(int(asked.top_logits), tuple(int(n) % (depth + 1) for n in asked.layers))

    def _mistake(self, what: str) -> InputError:
        return InputError(f"The drafter {self._name} {what}.")
