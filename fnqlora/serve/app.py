"""The endpoints."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

import fastapi
from fastapi import Request
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from fnqlora.serve import guard, protocol, responses
from fnqlora.serve.protocol import ChatRequest, Common, CompletionRequest
from fnqlora.serve.refusal import Refusal
from fnqlora.serve.scheduler import Scheduler, Ticket
from fnqlora.serve.served import Served, Task

_LEFT = 499  # the status of a response that no one reads


def create(models: Mapping[str, Served], scheduler: Scheduler, key: str | None, most_requests: int) -> fastapi.FastAPI:
    """`models` has each under every name that it answers to."""

    async def admit(request: Request) -> None:
        guard.admit(request, key)

    app = fastapi.FastAPI(openapi_url=None, dependencies=[fastapi.Depends(admit)])
    endpoints = _Endpoints(models, scheduler, most_requests)
    app.get("/v1/models")(endpoints.list_models)
    app.get("/v1/models/{name:path}")(endpoints.one_model)
    app.post("/v1/chat/completions")(endpoints.chat)
    app.post("/v1/completions")(endpoints.completion)
    for kind in Refusal, HTTPException, ClientDisconnect, Exception:
        app.add_exception_handler(kind, _error)
    return app


class _Endpoints:
    def __init__(self, models: Mapping[str, Served], scheduler: Scheduler, most_requests: int) -> None:
        self._models, self._scheduler, self._most = models, scheduler, most_requests
        self._in_flight, self._created = 0, int(time.time())
        self._body_bytes = guard.BODY_BYTES_WITH_IMAGES if any(x.sees for x in models.values()) else guard.BODY_BYTES

    async def list_models(self) -> Response:
        return _json({"object": "list", "data": list(map(self._describe, dict.fromkeys(self._models.values())))})

    async def one_model(self, name: str) -> Response:
        return _json(self._describe(self._named(name)))

    async def chat(self, request: Request) -> Response:
        return await self._answer(request, ChatRequest, Served.chat, responses.ChatResponse)

    async def completion(self, request: Request) -> Response:
        return await self._answer(request, CompletionRequest, Served.completion, responses.TextResponse)

    async def _answer(
        self, request: Request, kind: type[Common], prepare: Callable[[Served, Any], list[Task]],
        shape: type[responses.Response],
    ) -> Response:  # fmt: skip
        body = await guard.body(request, self._body_bytes)
        with contextlib.ExitStack() as stack:
            self._take_places(1, stack)
            asked = await run_in_threadpool(protocol.parse, kind, body)
            served = self._named(asked.model)
            ticket = Ticket(served, await run_in_threadpool(prepare, served, asked), asked.stream)
            self._take_places(min(len(ticket.tasks), self._most) - 1, stack)
            self._scheduler.submit(ticket)
            stack.callback(self._scheduler.cancel, ticket)
            stack.callback(asyncio.create_task(_until_it_leaves(request, ticket)).cancel)
            if asked.stream:
                return _Stream(shape(ticket).chunks(asked.stream_options.include_usage), stack.pop_all())
            return _json(await shape(ticket).whole())

    def _take_places(self, count: int, stack: contextlib.ExitStack) -> None:
        def give_back() -> None:
            self._in_flight -= count

        if self._in_flight + count > self._most:
            raise Refusal(429, f"The server has its limit of {self._most:,} prompts. Try again.", code="queue_full")
        self._in_flight += count
        stack.callback(give_back)

    def _named(self, name: str | None) -> Served:
        names = list(dict.fromkeys(served.name for served in self._models.values()))
        if name is None and len(names) > 1:
            raise Refusal(400, f"Pass model, as one of: {', '.join(names)}.", "model")
        if name is not None and name not in self._models:
            raise Refusal(
                404, f"There is no model {name!r:.100}. Pass one of: {', '.join(names)}.", "model", "model_not_found"
            )
        return self._models[names[0] if name is None else name]

    def _describe(self, served: Served) -> responses.Json:
        about = {"id": served.name, "object": "model", "created": self._created, "owned_by": "fnqlora"}
        return about | {"max_model_len": served.context}


class _Stream(StreamingResponse):
    """Server-sent events. What the request holds is given back however they end."""

    def __init__(self, chunks: AsyncIterator[responses.Json], held: contextlib.ExitStack) -> None:
        super().__init__(self._events(chunks), media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        self._held = held

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._held, contextlib.suppress(OSError):
            await self.stream_response(send)

    @staticmethod
    async def _events(chunks: AsyncIterator[responses.Json]) -> AsyncIterator[str]:
        try:
            async for chunk in chunks:
                yield f"data: {json.dumps(chunk)}\n\n"
        except Refusal as refusal:
            yield f"data: {json.dumps(refusal.body)}\n\n"
        yield "data: [DONE]\n\n"


async def _until_it_leaves(request: Request, ticket: Ticket) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    ticket.fail(Refusal(_LEFT, "The client has left."))


async def _error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        served = "GET /v1/models, POST /v1/chat/completions and POST /v1/completions"
        error = Refusal(error.status_code, f"{error.detail}. This server has {served}.")
    if not isinstance(error, Refusal):
        error = Refusal(_LEFT if isinstance(error, ClientDisconnect) else 500, "The request failed.")
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(error.status)
    return _json(error.body, error.status, headers)


def _json(body: responses.Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(body), status, headers, "application/json")
