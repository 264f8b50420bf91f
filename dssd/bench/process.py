"""Each engine runs in a process of its own, so that threads and memory are its alone."""

import multiprocessing
import signal
import traceback
from contextlib import suppress
from pkgutil import resolve_name
from typing import Any

import psutil

from dssd.errors import InputError
from dssd.progress import Progress
from dssd.startup import collect_garbage_rarely

SAMPLE_EVERY = 0.05  # seconds between looks at a busy process's memory


def _serve(pipe: Any, class_name: str, arguments: tuple[Any, ...]) -> None:
    def progress(stage: str, fraction: float) -> None:
        pipe.send(("progress", (stage, fraction)))

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C does
    collect_garbage_rarely()
    served = None
    try:
        while True:
            method, given = pipe.recv()
            try:
                served = served or resolve_name(f"dssd.bench.{class_name}")(*arguments, progress)
                pipe.send(("result", getattr(served, method)(*given)))
            except InputError as error:
                pipe.send(("error", error))
            except Exception:
                pipe.send(("error", RuntimeError(traceback.format_exc())))
    except (EOFError, BrokenPipeError):  # the parent has gone
        return


class Remote:
    """An object of a class in this package, named as module:Class. The first call builds it."""

    def __init__(self, class_name: str, arguments: tuple[Any, ...], progress: Progress) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(
            target=_serve, args=(theirs, class_name, arguments), daemon=True
        )
        self._process.start()
        theirs.close()
        self._class_name, self._progress = class_name, progress
        self._watched = psutil.Process(self._process.pid)
        self.peak_bytes = 0  # during the last call

    def call(self, method: str, *arguments: Any) -> Any:
        self.peak_bytes = 0
        try:
            self._children = self._watched.children()  # which is too slow to ask at each look
            self._pipe.send((method, arguments))
            while True:
                ready = self._pipe.poll(SAMPLE_EVERY)
                self.peak_bytes = max(self.peak_bytes, self._memory())
                if ready and (message := self._pipe.recv())[0] == "progress":
                    self._progress(*message[1])
                elif ready:
                    break
        except (EOFError, OSError, psutil.Error) as error:
            raise RuntimeError(
                f"The process of {self._class_name} died. Is memory short?"
            ) from error
        if message[0] == "error":
            raise message[1]
        return message[1]

    def _memory(self) -> int:
        """Its own, or that of a server that it has started."""
        with suppress(psutil.Error):
            return int(max(each.memory_info().rss for each in (self._watched, *self._children)))
        return 0

    def close(self) -> None:
        with suppress(psutil.Error):
            for child in self._watched.children():
                child.kill()
        self._process.kill()
        self._process.join()
        self._pipe.close()
