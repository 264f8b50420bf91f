"""Numba's compilation, which takes most of a first launch: its cache, and reports on it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numba
from numba.core import event
from numba.core.caching import FunctionCache

from dssd.progress import Progress

STAGE = "Preparing the kernels (a minute or two, the first time)"
FUNCTIONS = 85  # about so many are compiled, counting Numba's own


class _ForgivingCache(FunctionCache):
    """A file that is damaged, or cannot be written, only costs a compilation."""

    def load_overload(self, *key: Any) -> Any:
        try:
            return super().load_overload(*key)
        except Exception:  # unpickling a damaged file can raise anything
            self._empty()
            return None

    def save_overload(self, *entry: Any) -> None:
        try:
            super().save_overload(*entry)
        except OSError:  # the index may now name a file that holds other code
            self._empty()

    def _empty(self) -> None:
        with suppress(OSError):
            self.flush()


def cached_jit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`numba.njit`, with the machine code kept on disk."""

    def decorate(function: Callable[..., Any]) -> Any:
        dispatcher = numba.njit(**options)(function)
        with suppress(RuntimeError):  # no folder can be written
            dispatcher._cache = _ForgivingCache(function)
        return dispatcher

    return decorate


class _Counter(event.Listener):
    def __init__(self, progress: Progress) -> None:
        self._progress, self._done = progress, 0

    def on_start(self, _: object) -> None: ...

    def on_end(self, _: object) -> None:
        self._done += 1
        self._progress(STAGE, min(0.98, self._done / FUNCTIONS))


@contextmanager
def compiling(progress: Progress) -> Iterator[None]:
    progress(STAGE, 0)
    with event.install_listener("numba:compile", _Counter(progress)):
        yield
    progress(STAGE, 1)
