"""Refuses HTTP requests before Gradio sees them: routes that the page has no use for, and bodies
that would stall every visitor while they were parsed."""

import json
import re
from collections.abc import Collection
from contextlib import suppress

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dssd.serving.body_limits import TOO_MANY, has_too_many_values
from dssd.serving.gradio_internals import CANCELLED_EVENT

# Others fetch URLs, take uploads, or store and hand out what visitors sent.
OPEN_ROUTES = re.compile(
    r"(queue|call|run|heartbeat)/.*|(info|openapi\.json|cancel|reset|component_server|startup-events"
    r"|app_id|login_check|theme\.css)/?"
)


class RequestFilter:
    def __init__(self, app: ASGIApp, files: Collection[str]) -> None:
        self._app, self._files = app, {f"file={path}" for path in files}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        _, in_api, route = scope.get("path", "").partition("/gradio_api/")
        if in_api and not (route in self._files or OPEN_ROUTES.fullmatch(route)):
            await JSONResponse({"detail": "Not Found"}, 404)(scope, receive, send)
        elif scope.get("method") == "POST":
            with suppress(ClientDisconnect):
                await self._post(route, scope, receive, send)
        else:
            await self._app(scope, receive, send)

    async def _post(self, route: str, scope: Scope, receive: Receive, send: Send) -> None:
        unread = [await Request(scope, receive).body()]
        if has_too_many_values(unread[0]):
            # In this form, Gradio's clients show the message.
            fault = {"__type__": "validate", "is_valid": False, "parameter_name": "prompt"}
            refusal = JSONResponse({"detail": [fault | {"message": TOO_MANY}]}, 422)
            return await refusal(scope, receive, send)
        if route == "cancel":
            with suppress(ValueError, LookupError, TypeError, RecursionError):  # Gradio refuses it
                CANCELLED_EVENT.set(json.loads(unread[0])["event_id"])

        async def replay() -> Message:
            return {"type": "http.request", "body": unread.pop()} if unread else await receive()

        return await self._app(scope, replay, send)
