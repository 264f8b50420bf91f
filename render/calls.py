"""What the viewer asks of the server. These skip the queue, need no model and keep nothing."""

import base64
from collections.abc import Callable
from typing import Any

import static
from dssd.errors import InputError
from dssd.records.saved import from_json
from render.views import recorded_view, run_html, view

Answer = dict[str, Any]


def recorded(number: Any) -> Answer:
    known = isinstance(number, int) and number in range(len(static.examples()))
    return recorded_view(number) if known else {"error": "There is no such recorded run."}


def open_saved(in_base64: Any) -> Answer:
    return _or_error(lambda: view(from_json(base64.b64decode(str(in_base64))), recorded=True))


def open_kept(saved: Any) -> Answer:
    return _or_error(lambda: view(from_json(str(saved).encode())))


def export(saved: Any) -> Answer:
    return _or_error(lambda: {"html": run_html(from_json(str(saved).encode()))})


def _or_error(work: Callable[[], Answer]) -> Answer:
    try:
        return work()
    except InputError as error:
        return {"error": str(error)}
