"""Records a computation once, as steps over fixed buffers, and replays it for each layout."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dssd.kernels.blocks import BLOCK
from dssd.kernels.cpu import attention
from dssd.kernels.cpu.block_tile import ROUNDED_BYTES
from dssd.kernels.cpu.launch import launch
from dssd.kernels.cpu.step import (
    ACTIVATIONS,
    ATTEND,
    EMBED,
    LINEAR,
    LOAD,
    PREPARE,
    ROTATE,
    STEP,
    STORE,
)
from dssd.kernels.cpu.storage import BlockCache, PackedMatrix, aligned_zeros, round_up
from dssd.kernels.cpu.tile import COMPACT, STRIP
from dssd.kernels.layout import SLOT, TOKEN, Layout, Limits
from dssd.kernels.protocol import Floats, Norm


@dataclass(frozen=True, eq=False)
class Value:
    """Stands for activations [rows, width] while a computation is recorded."""

    width: int


class Recorder:
    """`Ops` that write down steps. A step's fields may hold values and arrays, for now."""

    def __init__(self, max_rows: int) -> None:
        self.steps: list[dict[str, Any]] = []
        self.scratch_floats = max_rows * STRIP
        self.limits = Limits(max_rows)
        self.owners: list[Any] = []  # of memory that the steps know only by its address

    def embed(
        self,
        matrix: PackedMatrix,
        column: int = TOKEN,
        scale: float = 1.0,
        residual: Value | None = None,
    ) -> Value:
        assert COMPACT not in matrix.strips[:, 1], "this matrix was not marked as looked up"
        self.limits.cap(column, matrix.outputs)
        fields = {"column": column, "factor": scale, "residual": residual, "data": matrix.strips}
        return self._add(EMBED, Value(matrix.inputs), matrix, width=matrix.inputs, **fields)

    def linear(self, x: Value, matrix: PackedMatrix, residual: Value | None = None) -> Value:
        if x.width != matrix.inputs or (residual and residual.width != matrix.outputs):
            raise ValueError(f"a {matrix.outputs} x {matrix.inputs} matrix does not fit its input")
        rounded = Value(x.width // BLOCK * ROUNDED_BYTES // 4) if matrix.rounds_input else None
        if matrix.norm or rounded:
            x = self._prepare(x, matrix.norm, rounded=rounded)
        x = self._add(
            LINEAR,
            Value(matrix.outputs),
            x=x,
            residual=None if matrix.result_norm else residual,
            width=x.width,
            rounded=rounded,
            data=matrix.strips,
            strips=len(matrix.strips),
            owner=matrix,
            scale=matrix.scale,
            bias=matrix.bias,
            activation=ACTIVATIONS[matrix.activation],
            gated=matrix.gated,
        )
        return self._prepare(x, matrix.result_norm, residual=residual) if matrix.result_norm else x

    def _prepare(self, x: Value, norm: Norm | None, **fields: Any) -> Value:
        if norm:
            fields |= {"out": Value(x.width), "data": norm.weight, "bias": norm.bias}
            fields |= {"eps": norm.eps, "centred": norm.centred}
        self.steps.append({"op": PREPARE, "x": x, "width": x.width, **fields})
        out: Value = fields.get("out", x)
        return out

    def attend(self, qkv: Value, cache: BlockCache, layer: int) -> Value:
        shape = cache.attention
        self.limits.cap_to_cache(cache.sequences, cache.slots)
        needed = attention.scratch_floats(
            shape.heads // shape.kv_heads, shape.head_dim, cache.slots
        )
        self.scratch_floats = max(self.scratch_floats, needed)
        fields = {
            "x": qkv,
            "data": cache.data[0, 0, layer],
            "heads": shape.heads,
            "kv_heads": shape.kv_heads,
            "head_dim": shape.head_dim,
            "rotations": cache.rotations[layer],
            "rotated": cache.rotations[layer].shape[1],
            "factor": shape.score_scale,
            "sequence_bytes": cache.data.strides[0],
            "block_bytes": cache.data.strides[1],
            "head_bytes": cache.data.strides[3],
            "kind": cache.kind,
            "window": shape.window(layer),
            "norms": None if shape.norms is None else shape.norms[layer].numpy(),
            "eps": shape.eps,
        }
        self.steps.append({"op": ROTATE, **fields})
        return self._add(ATTEND, Value(shape.heads * shape.head_dim), **fields)

    def store(self, table: Floats, x: Value) -> None:
        self.limits.cap(SLOT, len(table))
        self.steps.append({"op": STORE, "x": x, "width": x.width, "data": table})

    def load(self, table: Floats, column: int = SLOT) -> Value:
        slots, width = table.shape
        self.limits.cap(column, slots)
        return self._add(LOAD, Value(width), width=width, data=table, column=column)

    def _add(self, op: int, out: Value, owner: object = None, **fields: Any) -> Value:
        self.owners.append(owner)
        self.steps.append({"op": op, "out": out, **fields})
        return out


def _allocate(
    steps: Sequence[dict[str, Any]], results: Sequence[Value], rows: int
) -> dict[Value, Floats]:
    """Give each value a buffer, reusing those of dead values so that they stay in cache."""
    last_use = {v: i for i, step in enumerate(steps) for v in step.values() if isinstance(v, Value)}
    buffers: dict[Value, Floats] = {}
    spare: dict[int, list[Floats]] = defaultdict(list)
    for index, step in enumerate(steps):
        for out in (v for v in step.values() if isinstance(v, Value) and v not in buffers):
            # One more cache line keeps the rows of a tile from competing for one cache set.
            shape = (rows, round_up(out.width, STRIP) + 16)
            buffers[out] = spare[out.width].pop() if spare[out.width] else aligned_zeros(shape)
        for value in {v for v in step.values() if isinstance(v, Value)}:
            if last_use[value] == index and value not in results:
                spare[value.width].append(buffers[value])
    return buffers


class RecordedProgram:
    def __init__(
        self,
        compute: Callable[[Recorder], Sequence[Value]],
        max_rows: int,
        threads: int,
        free_cores: Callable[[], int],
    ) -> None:
        self.compute, self.max_rows, self._free_cores = compute, max_rows, free_cores
        self.sibling = partial(RecordedProgram, threads=threads, free_cores=free_cores)
        self._recorder = recorder = Recorder(max_rows)  # keeps alive what the steps point to
        results = compute(recorder)
        self._buffers = buffers = _allocate(recorder.steps, results, max_rows)
        self._results = [buffers[value][:, : value.width] for value in results]
        self._scratch = [aligned_zeros((recorder.scratch_floats,)) for _ in range(threads)]
        self._scratch_addresses = np.array([own.ctypes.data for own in self._scratch], np.int64)

        self._steps = steps = np.zeros(len(recorder.steps), STEP)
        for step, fields in zip(steps, recorder.steps, strict=True):
            for name, field in fields.items():
                if isinstance(field, Value):
                    field = buffers[field]
                    if name != "residual":  # which has the stride of the output
                        step[f"{name}_stride"] = field.strides[0]
                step[name] = field.ctypes.data if isinstance(field, np.ndarray) else field or 0
        linear = np.flatnonzero(steps["op"] == LINEAR)
        steps["next"][linear] = np.roll(linear, -1)

    @property
    def last_matrix(self) -> PackedMatrix | None:
        """If its last step is a linear layer with no residual."""
        last = self._recorder.steps[-1]
        return self._recorder.owners[-1] if last["op"] == LINEAR and not last["residual"] else None

    def end_after(self, strips: int) -> None:
        """From now on, the last matrix is read only so far."""
        self._steps["strips"][-1] = strips

    def __call__(self, layout: Layout) -> list[Floats]:
        self._recorder.limits.check(layout)
        launch(self._steps, layout, self._scratch_addresses[: self._free_cores()])
        return [result[: len(layout)] for result in self._results]
