"""All that the server uses or changes inside Gradio, where Gradio has no public way.

tests/serving/test_gradio_server.py holds each change to the installed version.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any
from urllib.parse import quote

import gradio as gr
import jinja2
import meteorjson
from gradio import processing_utils, routes
from gradio.state_holder import SessionState, StateHolder

UNCLAIMED_SECONDS = 60  # for which an answer waits for a client that is not listening
SWEEP_SECONDS = 1.0

# Gradio never stops its loading screen's timer. The browser would draw every frame for good, which
# slows a run on the same two cores by 7%. The page shows none of those timers.
NO_TIMERS = """<script>{
const request = requestAnimationFrame;
const caller = () => new Error().stack.match(/[/]assets[/](\\w+)/)?.[1];
window.requestAnimationFrame = (then) => (caller() === "statustracker" ? 0 : request(then));
}</script>"""

CANCELLED_EVENT = ContextVar[Any]("cancelled_event", default=None)  # that a request names


class _EmptySession(SessionState):
    def _update_value_in_config(self, key: int, value: Any) -> None:
        """Gradio would keep every input and output here, and hand them out as a deep link."""


class _NoSessions(StateHolder):
    """The page has no state on the server, so all visitors share one session that stays empty."""

    def __init__(self, blocks: gr.Blocks) -> None:
        super().__init__()
        self.set_blocks(blocks)
        self._session = _EmptySession(blocks)

    def __getitem__(self, session_id: str) -> SessionState:
        return self._session


class _Events(dict[str, Any]):
    """Gradio's loops and idle threads hold on to their last event, so a finished one is emptied."""

    def pop(self, key: str, default: Any = None) -> Any:
        if event := super().pop(key, default):
            event.data.data.clear()
            vars(event.request).update(_body=b"", _json=None)
        return event


async def _leave_files_alone(data: Any, *_: Any, **__: Any) -> Any:
    """Gradio would fetch any URL that a request marks as a file."""
    return data


async def _cancel_one(task_ids: set[str]) -> list[str]:
    """Gradio would cancel all of a client's requests, when it is told to cancel one."""
    names = {f"{task_id}<gradio-sep>{CANCELLED_EVENT.get()}" for task_id in task_ids}
    tasks = [task for task in asyncio.all_tasks() if task.get_name() in names and task.cancel()]
    await asyncio.gather(*tasks, return_exceptions=True)
    return []


class Housekeeping:
    """Makes a Gradio app forget its visitors, and keeps its queue from wasting the processor."""

    def __init__(self) -> None:
        self._idle_since: dict[str, float] = {}  # by session

    def forget(self, session: str | None) -> None:
        """Its tab is closed, so nobody will come for what is waiting."""
        self._idle_since[session or ""] = -UNCLAIMED_SECONDS

    @asynccontextmanager
    async def lifespan(self, app: Any) -> AsyncIterator[None]:
        blocks = app.get_blocks()
        app.state_holder = _NoSessions(blocks)
        processing_utils.async_move_files_to_cache = _leave_files_alone
        routes.cancel_tasks = _cancel_one
        queue = blocks._queue
        queue.event_ids_to_events = _Events()
        # Gradio looks at its queue a thousand times a second, which takes a tenth of a core.
        queue.sleep_when_free, queue.progress_update_sleep_when_free = 0.015, 0.2
        # And it would keep a table of past events, to sum it up with pandas after each.
        queue.ANALYTICS_MAX_EVENTS, queue.ANAYLTICS_CACHE_FREQUENCY = 1, float("inf")
        sweeping = asyncio.create_task(self._sweep(app, queue))
        yield
        sweeping.cancel()

    async def _sweep(self, app: Any, queue: Any) -> None:
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            events, now = queue.event_ids_to_events, time.monotonic()
            busy = {event.session_hash for event in events.values()}
            app.iterators_to_reset &= events.keys()
            since, self._idle_since = self._idle_since, {}
            for session in {*queue.pending_messages_per_session, *queue.pending_event_ids_session}:
                last = since.get(session, now)
                if session in busy:
                    self._idle_since[session] = last if last < 0 else now
                elif now - last < UNCLAIMED_SECONDS:
                    self._idle_since[session] = last
                else:
                    queue.pending_messages_per_session.pop(session, None)
                    queue.pending_event_ids_session.pop(session, None)


def exact_number(number: int | None, request: gr.Request | None) -> Any:
    """The JSON writer behind Gradio's own clients takes 64 bits at most, unless given digits."""
    if number is None or number < 2**64 or not (request and "/queue/" in request.url.path):
        return number
    return meteorjson.Fragment(str(number))


def wrap_bare_requests() -> None:
    """A component's server functions get Starlette's request, and `spaces` fails on any but
    Gradio's. To be called once `spaces` has put its own wrapper here."""
    inner = gr.utils.get_function_with_locals

    def with_locals(*given: Any, **named: Any) -> Any:
        if not isinstance(named.get("request"), gr.Request | None):
            named["request"] = gr.Request(named["request"])
        return inner(*given, **named)

    gr.utils.get_function_with_locals = with_locals


def send_first(html: str) -> None:
    """Put this above Gradio's element, in the document that the server sends."""
    templates, start = routes.templates.env, "<gradio-app"
    own = jinja2.FileSystemLoader(routes.STATIC_TEMPLATE_LIB)

    def load(name: str) -> str:
        return own.get_source(templates, name)[0].replace(start, "{{ first | safe }}" + start, 1)

    templates.loader, templates.globals["first"] = jinja2.FunctionLoader(load), NO_TIMERS + html


def import_script(path: Path) -> str:
    """JavaScript that imports a served module, under whatever root Gradio is mounted."""
    address = f"/gradio_api/file={quote(path.as_posix())}"
    return f'import(gradio_config.root.replace(/[/]$/, "") + "{address}")'
