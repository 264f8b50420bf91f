"""Reports on Numba's compilation, which takes most of a first launch."""

from collections.abc import Iterator
from contextlib import contextmanager

from numba.core import event

from dssd.progress import Progress

STAGE = "Preparing the kernels (about 25 s, the first time)"
FUNCTIONS = 85  # about so many are compiled, counting Numba's own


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
