"""The routes that E2B's code interpreter clients call."""

import asyncio
import os
import socket
from contextlib import closing, suppress
from functools import partial
from typing import Any

from agentenv.interpreter import web
from agentenv.interpreter.contexts import Contexts, Run
from agentenv.interpreter.events import Output
from agentenv.interpreter.web import Refused, Request


async def serve(listener: socket.socket) -> None:
    contexts = Contexts()
    server = await asyncio.start_server(partial(_answer, contexts), sock=listener, limit=web.HEAD_BYTES_MAX)
    await server.serve_forever()


async def _answer(contexts: Contexts, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer), suppress(ConnectionError, asyncio.IncompleteReadError):
        try:
            request = await web.read_request(reader)
            if (request.method, request.path) == ("POST", "/execute"):
                await _execute(contexts, request, reader, writer)
            else:
                writer.write(web.response(200, await _manage(contexts, request)))
        except Refused as refusal:
            writer.write(web.response(refusal.status, {"code": refusal.status, "message": str(refusal)}))


async def _manage(contexts: Contexts, request: Request) -> object:
    match request.method, request.path.split("/")[1:]:
        case "GET", ["contexts"]:
            return [context.describe() for context in contexts.all()]
        case "POST", ["contexts"]:
            body = web.json_object(request.body)
            return (await contexts.create(_string(body, "language"), _string(body, "cwd"))).describe()
        case "POST", ["contexts", context_id, "restart"]:
            await contexts.find(context_id).restart()
        case "DELETE", ["contexts", context_id]:
            await contexts.remove(context_id)
        case _:
            raise Refused(404, f"the code interpreter has no route {request.method} {request.path[:200]}")
    return {}


async def _execute(
    contexts: Contexts, request: Request, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    body = web.json_object(request.body)
    code, context_id, language = (_string(body, field) for field in ("code", "context_id", "language"))
    if code is None:
        raise Refused(400, "`code` is missing")
    if context_id and language:
        raise Refused(400, "give `context_id` or `language`, not both")
    run_env = _variables(body.get("env_vars") or {})
    context = contexts.find(context_id) if context_id else contexts.default(language)

    def write(line: bytes) -> None:
        if not writer.is_closing():
            writer.write(web.chunk(line))

    with context.place_in_line():
        writer.write(web.stream_head())
        hung_up = asyncio.create_task(_wait_for_hang_up(reader))
        try:
            await context.run(Run(code, run_env, Output(write), hung_up))
            write(b"")
            await writer.drain()
        finally:
            hung_up.cancel()


async def _wait_for_hang_up(reader: asyncio.StreamReader) -> None:
    with suppress(OSError):
        while await reader.read(4096):
            pass


def _string(body: dict[str, Any], field: str) -> str | None:
    if not isinstance(value := body.get(field), str | None):
        raise Refused(400, f"`{field}` must be a string")
    return value


def _variables(given: object) -> dict[str, str]:
    if not isinstance(given, dict):
        raise Refused(400, "`env_vars` must be an object")
    for name, value in given.items():
        if not name or "=" in name or not isinstance(value, str) or not _is_c_string(name + value):
            raise Refused(400, f"the variable {name[:200]!r} needs a name without `=`, and text without zero bytes")
    return given


def _is_c_string(text: str) -> bool:
    try:
        return b"\0" not in os.fsencode(text)
    except UnicodeEncodeError:
        return False
