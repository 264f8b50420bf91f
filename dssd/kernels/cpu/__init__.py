"""Numba kernels for CPUs. A row's result is the same bits in a pass of any shape."""

from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

import numpy as np
import torch

from dssd.kernels.cpu.program import RecordedProgram, Value
from dssd.kernels.cpu.screening import Screen, can_screen, screened_picker
from dssd.kernels.cpu.simd import INSTRUCTION_SET
from dssd.kernels.cpu.storage import HAS_FLOAT16, BlockCache, PackedMatrix, Slabs, aligned_zeros
from dssd.kernels.cpu.threads import FreeCores, choose_threading_layer, usable_cores
from dssd.kernels.memory import Memory, host_memory
from dssd.kernels.protocol import Attention, Floats, Linear, Mover, Ops, Picker, Program
from dssd.kernels.reference import pick_on_host


class CpuKernels:
    device = torch.device("cpu")
    notice: str | None = None
    tree_sizes: tuple[int, ...] = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16)
    expands_to = None if HAS_FLOAT16 else torch.float32

    def __init__(self, threads: int | None = None) -> None:
        self.threads = threads or usable_cores()
        plural = "s" if self.threads > 1 else ""
        self.name = f"Numba {INSTRUCTION_SET.upper()}, {self.threads} thread{plural}"
        self._slabs, self._free_cores = Slabs(), FreeCores()
        self._screens = WeakKeyDictionary[PackedMatrix, Screen]()
        choose_threading_layer()
        # PyTorch, which loads and trains, counts the host's cores even inside a container.
        torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))

    def memory(self) -> Memory:
        return host_memory()

    def threads_now(self) -> int:
        return min(self.threads, self._free_cores.count())

    def matrix(self, linear: Linear) -> PackedMatrix:
        return PackedMatrix(linear, self._slabs)

    def copy_rows(
        self, target: PackedMatrix, places: Sequence[int], source: PackedMatrix, rows: Sequence[int]
    ) -> None:
        (into,), (out_of,) = target.parts, source.parts
        into.copy_rows(np.asarray(places, np.int64), out_of, np.asarray(rows, np.int64))

    def cache(
        self, attention: Attention, layers: int, slots: int, sequences: int = 1
    ) -> BlockCache:
        return BlockCache(attention, layers, slots, sequences)

    def table(self, slots: int, width: int) -> Floats:
        return aligned_zeros((slots, width))

    def fill(self, table: Floats, states: Floats) -> None:
        table[: len(states)] = states

    def mover(self, cache: BlockCache, tables: Sequence[Floats]) -> Mover:
        def move(slots: Sequence[int], start: int) -> None:
            cache.move(slots, start)
            for table in tables:
                table[start : start + len(slots)] = table[list(slots)]

        return move

    def synchronize(self) -> None:
        """Programs finish before they return."""

    def compile(self, compute: Callable[[Ops], Sequence[Value]], max_rows: int) -> Program:
        return RecordedProgram(compute, max_rows, self.threads, self._free_cores.count)

    def picker(self, program: RecordedProgram, vocabulary: int) -> Picker:
        matrix = program.last_matrix
        if matrix is None or not can_screen(matrix):
            return pick_on_host(program, vocabulary)
        if matrix not in self._screens:
            self._screens[matrix] = Screen(matrix, self._slabs)
        return screened_picker(program, matrix, self._screens[matrix])
