"""A GGUF file's header: its keys, and where its tensors are. Every size in it is checked."""

import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from dssd.errors import InputError, first_line

MAX_HEADER_BYTES, MAX_STRINGS = 256 << 20, 4_000_000  # the largest real ones have a tenth of these
SPLIT = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
CUT_OFF = "It is cut off, or its header claims more than it holds."


class TensorPlace(NamedTuple):
    path: Path
    offset: int
    size: int  # bytes
    type: str
    shape: tuple[int, ...]  # with the outputs first

    def read(self, rows: int | None = None) -> NDArray[np.uint8]:
        """[outputs, bytes], or only the first rows. A vector is one row."""
        row_bytes = self.size // (self.shape[0] if len(self.shape) > 1 else 1)
        count = self.size if rows is None else rows * row_bytes
        return np.fromfile(self.path, np.uint8, count, offset=self.offset).reshape(-1, row_bytes)


class _Reader(gguf.GGUFReader):
    """The package's own makes several arrays for each token, and reads on past a file's end."""

    def __init__(self, path: Path) -> None:
        self.lists: dict[int, list[Any]] = {}
        super().__init__(path)

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if offset + np.dtype(dtype).itemsize * int(count) > len(self.data):
            raise ValueError(CUT_OFF)
        return super()._get(offset, dtype, count, override_order)

    def _get_str(self, offset: int) -> Any:
        if offset + int(self._get(offset, np.uint64)[0]) > MAX_HEADER_BYTES:
            raise ValueError(CUT_OFF)
        return super()._get_str(offset)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        """A list is read at once, and leaves only its number in `lists`."""
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        header = memoryview(self.data[:MAX_HEADER_BYTES])
        (kind, count), at = struct.unpack_from("<IQ", header, orig_offs), orig_offs + 12
        if count > MAX_STRINGS:
            raise ValueError(CUT_OFF)
        if kind == gguf.GGUFValueType.STRING:
            items = []
            for _ in range(count):
                end = at + 8 + struct.unpack_from("<Q", header, at)[0]
                if end > len(header):
                    raise ValueError(CUT_OFF)
                items.append(str(header[at + 8 : end], "utf-8", "replace"))
                at = end
        else:
            numbers = self._get(at, self.gguf_scalar_to_np[gguf.GGUFValueType(kind)], count)
            items, at = numbers.tolist(), at + numbers.nbytes
        self.lists[orig_offs] = items
        return at - orig_offs, [np.array([orig_offs])], [0], [gguf.GGUFValueType.ARRAY]

    def keys(self) -> dict[str, Any]:
        return {
            name: self.lists[int(field.parts[-1][0])]
            if field.types == [gguf.GGUFValueType.ARRAY]
            else field.contents()
            for name, field in self.fields.items()
        }


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except struct.error as error:
        raise InputError(f"Cannot read {path.name}. {CUT_OFF}") from error
    except Exception as error:  # a damaged header can lead the reader to any kind
        raise InputError(f"Cannot read {path.name} as GGUF. {first_line(error)}") from error


def split_names(name: str) -> list[str]:
    """All files of a model, from the name of any one."""
    if not (found := SPLIT.search(name)):
        return [name]
    return [SPLIT.sub(f"-{n:05}-of-{found[2]}", name) for n in range(1, int(found[2]) + 1)]


def read_header(path: Path) -> tuple[dict[str, Any], dict[str, TensorPlace]]:
    """Of a model in one file or in several, of which the first has the keys."""
    keys: dict[str, Any] = {}
    tensors: dict[str, TensorPlace] = {}
    names = split_names(path.name)
    for file in map(path.with_name, names):
        if not file.is_file():
            raise InputError(f"There is no file {file}.")
        with reading(file):
            reader = _Reader(file)
            if reader.endianess != gguf.GGUFEndian.LITTLE:
                raise ValueError("It is big-endian.")
            keys = keys or reader.keys()
            for each in reader.tensors:
                shape, size = tuple(map(int, each.shape[::-1])), int(each.n_bytes)
                place = TensorPlace(file, int(each.data_offset), size, each.tensor_type.name, shape)
                tensors[each.name] = place
    if (parts := keys.get("split.count") or 1) != len(names):
        raise InputError(
            f"{path.name} is one of several files, to be named as in -00001-of-{parts:05}.gguf."
        )
    return keys, tensors
