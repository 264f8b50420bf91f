"""A run as versioned JSON. Opening one needs no model, and trusts nothing in the file."""

import json
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pydantic import ConfigDict, TypeAdapter, ValidationError, with_config

from dssd.errors import InputError, quoted
from dssd.files import write_atomically
from dssd.records.generation import Generation
from dssd.records.older_runs import with_origins
from dssd.records.parts import Round

KIND, FORMAT = "dssd-run", 1
MAX_BYTES = 32_000_000
MOST_ROWS, MOST_SOURCES, MOST_LANES = (
    256,
    64,
    8,
)  # far above any real run's, and a bound on drawing one


# To measure a string, pydantic has to encode it, and so refuses one that is not Unicode.
@with_config(ConfigDict(allow_inf_nan=False, str_max_length=MAX_BYTES))
@dataclass(frozen=True)
class _File:
    kind: str
    format: int
    run: Generation


@cache
def _adapter() -> TypeAdapter[_File]:
    return TypeAdapter(_File)


def to_json(run: Generation) -> str:
    return _adapter().dump_json(_File(KIND, FORMAT, run)).decode()


def from_json(data: bytes) -> Generation:
    _check_size(len(data))
    try:
        whole = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"This file is damaged, or is no saved run: {error}.") from error
    if not isinstance(whole, dict) or whole.get("kind") != KIND:
        raise InputError("This file is no saved run of DSSD.")
    if type(version := whole.get("format")) is not int or version < 1:
        raise InputError(f"This saved run is damaged: its format is {quoted(version)}.")
    if version > FORMAT:
        raise InputError(f"This run has format {version}, which needs a newer DSSD to open.")
    try:
        run = _adapter().validate_python(whole).run
        _check(run)
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"]))
        raise InputError(f"This saved run is damaged at {place}: {fault['msg']}.") from error
    except ValueError as error:
        raise InputError(f"This saved run is damaged: {error}.") from error
    return with_origins(run)


def save_run(run: Generation, file: str | os.PathLike[str]) -> None:
    write_atomically(Path(file).expanduser(), to_json(run).encode())


def open_run(file: str | os.PathLike[str]) -> Generation:
    path = Path(file).expanduser()
    try:
        _check_size(path.stat().st_size)
        return from_json(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"This file has {size / 1e6:,.1f} MB, and the limit is {MAX_BYTES / 1e6:g}."
        )


def _check(run: Generation) -> None:
    """What the types cannot say: that the parts agree."""
    others = [*filter(None, [run.ar]), *run.alone]
    if any(each.ar for each in others):
        raise ValueError("its plain run has a plain run")
    if len(run.alone) > MOST_LANES or any(each.alone for each in others):
        raise ValueError("it has too many runs in its race")
    for each in (run, *others):
        if not each.rounds:
            raise ValueError("it has no rounds")
        sizes = {"prompt": len(each.inputs.tokens), "prediction": len(each.inputs.prediction)}
        sizes["answer"] = len(each.ids)
        for number, round_ in enumerate(each.rounds):
            if not _is_sound(round_, sizes):
                raise ValueError(f"the parts of round {number} do not agree")
    counts = run.reused_tokens, run.exit_layer, run.setup.threads, run.setup.clock_mhz
    if not all(0 <= (count or 0) < 1e9 for count in counts):
        raise ValueError("one of its counts is out of range")
    sources = {*run.possible_sources, *run.sources, *run.stats["drafted"]}
    if len(sources) > MOST_SOURCES or len(run.setup.pass_seconds) > MOST_ROWS:
        raise ValueError("it has too many sources or sizes of pass")
    batches = run.setup.batch_seconds
    if [rows for rows, _ in batches] != sorted({n for n, _ in batches if 0 < n <= MOST_ROWS}):
        raise ValueError("its sizes of batch are out of range or out of order")
    if not all(1e-9 < each < 1e9 for each in (*run.setup.pass_seconds, *dict(batches).values())):
        raise ValueError("its pass costs are not times")


def _is_sound(round_: Round, sizes: dict[str, int]) -> bool:
    parts = round_.draft_seconds, round_.verify_seconds, *dict(round_.drafter_seconds).values()
    return (
        0 < len(round_.ids) == len(round_.sources) == len(round_.texts) <= len(round_.tree) + 1
        and len(round_.drafted) < MOST_ROWS
        and len(round_.places) == len(round_.pieces)
        and all(0 <= place < sizes["answer"] for place in round_.places)
        and all(0 <= each.place < sizes[each.part] for each in round_.origins if each)
        and all(0 <= node.parent <= row for row, node in enumerate(round_.tree))
        and 1e-9 < round_.seconds < 1e9
        and all(0 <= seconds <= round_.seconds for seconds in parts)
    )
