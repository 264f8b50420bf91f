"""How many threads a pass runs on, and which of Numba's pools they come from."""

import os
import sys
import time

import joblib
import numba
import psutil

WINDOW = 0.25  # seconds between looks at the machine's load
BUSY = 0.6  # other programs have a core to themselves once they use this much of one


def usable_cores() -> int:
    """Physical cores within this process's affinity and quota, capped by NUMBA_NUM_THREADS."""
    cap = numba.config.NUMBA_NUM_THREADS
    return int(min(joblib.cpu_count(only_physical_cores=True), cap))


def choose_threading_layer() -> None:
    """On macOS, torch and Numba may each bring an OpenMP, and two in one process can crash.
    Numba's own work queue needs none. It is safe for one caller at a time, as `launch` ensures."""
    if sys.platform == "darwin":
        os.environ.setdefault("NUMBA_THREADING_LAYER", "workqueue")
        numba.config.reload_config()


class FreeCores:
    """Counts the cores that other programs leave to us. A thread beyond those is put aside for
    milliseconds at a time, in the middle of a task that the other threads then wait for."""

    def __init__(self) -> None:
        self._looked, self._others = time.monotonic(), self._others_seconds()
        self._count, self._taken = len(self._cores()), 0

    def count(self) -> int:
        if (elapsed := time.monotonic() - self._looked) >= WINDOW:
            before, self._others = self._others, self._others_seconds()
            self._looked += elapsed
            taken = int(max(0.0, self._others - before) / elapsed + 1 - BUSY)
            # A burst, such as a browser's redraw, is over by the time that it is seen.
            self._count = max(1, len(self._cores()) - min(taken, self._taken))
            self._taken = taken
        return self._count

    @staticmethod
    def _cores() -> set[int]:
        if sys.platform == "linux":
            return os.sched_getaffinity(0)
        return set(range(os.cpu_count() or 1))

    def _others_seconds(self) -> float:
        """Programs of low priority give way by themselves, so their time is not counted."""
        cores, times = self._cores(), enumerate(psutil.cpu_times(percpu=True))
        busy = sum(each.user + each.system for core, each in times if core in cores)
        return float(busy - time.process_time())
