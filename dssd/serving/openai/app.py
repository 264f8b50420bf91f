"""The API's routes. docs/serving.md describes them."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, Awaitable, Sequence
from contextlib import aclosing, suppress
from functools import partial
from itertools import product
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from dssd.errors import ContextFullError, InputError, QueueFullError, quoted
from dssd.records.status import JobStatus
from dssd.serving.body_limits import TOO_MANY, has_too_many_values
from dssd.serving.job import JobRequest
from dssd.serving.openai import access
from dssd.serving.openai.errors import ApiError
from dssd.serving.openai.requests import Completion, parse
from dssd.serving.openai.responses import Json, Writer
from dssd.serving.watch import watch
from dssd.serving.worker import Worker

MAX_BODY_BYTES = 8_000_000
STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


def _failure(status: JobStatus) -> ApiError:
    message = status.error or "The request was stopped."
    if status.cause is QueueFullError:
        return ApiError(message, 429, code="rate_limit_exceeded")
    if not (status.cause and issubclass(status.cause, InputError)):
        return ApiError(message, 500)
    code = "context_length_exceeded" if status.cause is ContextFullError else None
    return ApiError(message, param=status.option, code=code)


async def _read_body(request: Request) -> Any:
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > MAX_BODY_BYTES:
            raise ApiError(f"The request has over {MAX_BODY_BYTES // 10**6} MB.", 413)
    if has_too_many_values(bytes(body)):
        raise ApiError(TOO_MANY, 413)
    try:
        return json.loads(body)
    except (ValueError, RecursionError) as error:
        raise ApiError(f"The body is not valid JSON: {error}.") from error


class _Reply(Response):
    """Runs a request's jobs while it is sent. If its client leaves, they are cancelled."""

    def __init__(self, worker: Worker, asked: Completion, model: str, caller: str) -> None:
        self._worker, self._asked, self._writer = worker, asked, Writer(asked, model)
        self._job = partial(JobRequest, model, visitor=caller, eager=asked.stream)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def answer() -> None:
            async with aclosing(self._choices()) as choices:
                try:
                    await anext(choices)
                    if self._asked.stream:
                        return await self._stream(choices, send)
                    whole = [choice async for choice in choices if choice]
                    response = JSONResponse(self._writer.body(whole, last=True))
                except ApiError as error:
                    response = error.response()
            await response(scope, receive, send)

        both = [asyncio.ensure_future(each) for each in (answer(), receive())]
        try:
            done, _ = await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            for task in both:
                task.cancel()

    async def _choices(self) -> AsyncGenerator[Json | None, None]:
        """Each choice, or each part of one in a stream. Before those comes a None, at each look
        at a job that has not failed, so the first says that the request was taken."""
        asked = self._asked
        for place, (prompt, number) in enumerate(product(asked.prompts, range(asked.n))):
            options, sent = dict(asked.options), 0
            if type(options.get("seed")) is int:  # and clients send negative ones too
                options["seed"] = number + (seed + 2**64 if (seed := options["seed"]) < 0 else seed)
            job = self._job(prompt, options, admitted=place > 0)
            async with aclosing(watch(self._worker, job)) as ticks:
                async for status in ticks:
                    if status.over and not status.generation:
                        raise _failure(status)
                    rounds = status.rounds[sent:] if status.generation or asked.stream else ()
                    yield None
                    if rounds or status.generation:
                        if asked.chat and asked.stream and not sent:
                            yield self._writer.opening()
                        sent += len(rounds)
                        yield self._writer.choice(rounds, status.generation)
                    if status.generation:
                        break

    async def _stream(self, choices: AsyncGenerator[Json | None, None], send: Send) -> None:
        def write(text: str, more: bool = True) -> Awaitable[None]:
            return send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        def event(body: Json) -> Awaitable[None]:
            return write(f"data: {json.dumps(body)}\n\n")

        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        asked, writer = self._asked, self._writer
        try:
            async for choice in choices:
                if choice:
                    last = choice["finish_reason"] and choice["index"] + 1 == asked.n * len(
                        asked.prompts
                    )
                    await event(writer.body([choice], last and not asked.stream_usage))
            if asked.stream_usage:
                await event(writer.body([], last=True))
        except ApiError as error:
            await event(error.body)
        await write("data: [DONE]\n\n", more=False)


def make_app(worker: Worker, keys: Sequence[str]) -> Starlette:
    started = int(time.time())

    def admit(request: Request) -> str:
        access.check_origin(request.headers, bool(keys))
        return access.caller(request.headers, keys)

    def find(name: str) -> str:
        if (model := worker.full_name(name or None)) not in worker.models:
            message = f"There is no model {quoted(name)}. There is: {', '.join(worker.models)}."
            raise ApiError(message, 404, "model", "model_not_found")
        return model

    def described(model: str) -> Json:
        return {"id": model, "object": "model", "created": started, "owned_by": "dssd"}

    async def complete(chat: bool, request: Request) -> Response:
        caller = admit(request)
        with suppress(ClientDisconnect):
            asked = parse(await _read_body(request), chat)
            return _Reply(worker, asked, find(asked.model), caller)
        return Response(status_code=400)

    async def models(request: Request) -> Response:
        admit(request)
        if name := request.path_params.get("name"):
            return JSONResponse(described(find(name)))
        return JSONResponse({"object": "list", "data": list(map(described, worker.models))})

    async def health(request: Request) -> Response:
        access.check_origin(request.headers, bool(keys))
        return JSONResponse({"status": "ok"})

    async def refuse(request: Request, error: Any) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(
                f"{error.detail}: {request.method} {request.url.path}", error.status_code
            )
        response: Response = error.response()
        return response

    routes = [
        Route("/v1/chat/completions", partial(complete, True), methods=["POST"]),
        Route("/v1/completions", partial(complete, False), methods=["POST"]),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", models),
        Route("/health", health),
    ]
    return Starlette(routes=routes, exception_handlers={ApiError: refuse, HTTPException: refuse})
