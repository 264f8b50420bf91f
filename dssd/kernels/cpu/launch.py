"""Runs a recorded program on all cores, in one call from Python.

Every thread walks the same steps. A step's tasks are dealt out in runs, so that each thread
streams one stretch of the weights; a thread that finishes early takes tasks from the others.
Threads wait for a step's tasks, never for each other, so a late thread holds nobody up.
"""

import hashlib
import threading
from functools import cache
from importlib import resources
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from dssd.compiling import cached_jit
from dssd.kernels.cpu import attention, dense
from dssd.kernels.cpu.attention import GROUP_ROWS
from dssd.kernels.cpu.dot import METHOD
from dssd.kernels.cpu.simd import LANES, REGISTERS, atomic_add, atomic_load, kernel, pause
from dssd.kernels.cpu.step import ATTEND, EMBED, LINEAR, LOAD, PREPARE, ROTATE, STORE
from dssd.kernels.layout import SEQUENCE, SLOT, Layout

Integers = NDArray[np.int64]
_POOL = threading.Lock()  # Numba's fallback thread pool aborts when two threads enter it
_CALLER = threading.local()


@kernel
def _group_rows(layout: Layout, threads: int, bounds: Integers) -> int:
    """Cut the rows into even groups of one sequence each, for attention. Return how many."""
    groups, first = 0, 0
    for end in range(1, len(layout) + 1):
        if end == len(layout) or layout[end, SEQUENCE] != layout[first, SEQUENCE]:
            rows = end - first
            parts = max((rows + GROUP_ROWS - 1) // GROUP_ROWS, min(threads, rows // 2))
            for part in range(parts):
                groups += 1
                bounds[groups] = first + rows * (part + 1) // parts
            first = end
    return groups


@kernel
def _work(
    steps: Any,
    layout: Layout,
    bounds: Integers,
    groups: int,
    counters: Integers,
    me: int,
    scratch: int,
) -> None:
    rows, threads = len(layout), len(counters) - 1
    for index in range(len(steps)):
        step = steps[index]
        tasks = rows
        if step.op == LINEAR:
            tasks = step.strips
        elif step.op == ROTATE:
            tasks = step.kv_heads * rows
        elif step.op == ATTEND:
            tasks = step.kv_heads * groups

        finished = 0
        for turn in range(threads):
            owner = (me + turn) % threads
            taken = counters.ctypes.data + owner * counters.strides[0] + 8 * index
            first, end = tasks * owner // threads, tasks * (owner + 1) // threads
            while first + atomic_load(taken) < end:
                task = first + atomic_add(taken, 1)
                if task >= end:
                    break
                finished += 1
                if step.op == LINEAR:
                    ahead = dense.strip_address(step, min(task + 1, end - 1))
                    if task + 1 == end:
                        after = steps[step.next]
                        ahead = dense.strip_address(after, after.strips * me // threads)
                    dense.linear(step, rows, task, ahead, scratch)
                elif step.op == ATTEND:
                    group, head = task % groups, task // groups
                    attention.attend(step, layout, bounds[group], bounds[group + 1], head, scratch)
                elif step.op == ROTATE:
                    attention.rotate(step, layout, task % rows, task // rows)
                elif step.op == PREPARE:
                    dense.prepare(step, task)
                elif step.op == EMBED:
                    dense.embed(step, task, layout[task, step.column], scratch)
                elif step.op == LOAD:
                    kept = step.data + 4 * step.width * layout[task, step.column]
                    dense.copy(step.out + task * step.out_stride, kept, step.width)
                elif step.op == STORE:
                    kept = step.data + 4 * step.width * layout[task, SLOT]
                    dense.copy(kept, step.x + task * step.x_stride, step.width)

        done = counters.ctypes.data + threads * counters.strides[0] + 8 * index
        if finished:
            atomic_add(done, finished)
        while atomic_load(done) < tasks:
            pause()


@cache
def _compiled() -> Any:
    # Numba's disk cache notices changes to this file alone, but it also keys on a closure's values.
    folders = resources.files("dssd.kernels"), resources.files("dssd.kernels.cpu")
    files = [file for folder in folders for file in folder.iterdir() if file.name.endswith(".py")]
    sources = b"".join(sorted(file.read_bytes() for file in files))
    version = f"{hashlib.sha256(sources).hexdigest()} {LANES} {REGISTERS} {METHOD}"

    @cached_jit(parallel=True, nogil=True)
    def run(
        steps: Any, layout: Layout, bounds: Integers, counters: Integers, scratch: Integers
    ) -> int:
        groups = _group_rows(layout, len(scratch), bounds)
        for me in numba.prange(len(scratch)):
            _work(steps, layout, bounds, groups, counters, np.int64(me), scratch[me])
        return len(version)

    return run


def launch(steps: NDArray[Any], layout: Layout, scratch: Integers) -> None:
    """Run the steps on a layout, with one thread for each address in `scratch`."""
    threads = len(scratch)
    bounds = np.zeros(len(layout) + 1, np.int64)
    counters = np.zeros((threads + 1, len(steps) + 16), np.int64)  # a cache line apart
    with _POOL:
        if getattr(_CALLER, "threads", None) != threads:
            numba.set_num_threads(threads)  # which is slow, and lasts for this thread
            _CALLER.threads = threads
        _compiled()(steps, layout, bounds, counters, scratch)
