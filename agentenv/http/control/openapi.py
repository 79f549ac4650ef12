"""The OpenAPI document, made from the same annotations that check requests."""

import inspect
import re
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import msgspec

from agentenv.http.control.routing import PARAMETER, Download, Route, Text

Json = dict[str, Any]

_NOT_JSON = {Download: "application/octet-stream", Text: "text/plain"}


class Error(msgspec.Struct, omit_defaults=True):
    code: int
    message: str
    error_code: str | None = None


def document(routes: Sequence[Route]) -> Json:
    kinds = [Error, *(kind for route in routes for kind in (route.body, route.reply) if kind not in (None, *_NOT_JSON))]
    schemas, components = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    schema_of = {id(kind): schema for kind, schema in zip(kinds, schemas, strict=True)}
    paths: dict[str, Json] = {}
    for route in routes:
        paths.setdefault(route.template, {})[route.method.lower()] = _operation(route, schema_of)
    return {
        "openapi": "3.1.0",
        "info": {"title": "AgentENV", "version": version("agentenv")},
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {
                "key": {"type": "apiKey", "in": "header", "name": "X-API-Key"},
                "volumeToken": {"type": "http", "scheme": "bearer"},
            },
        },
    }


def _operation(route: Route, schema_of: dict[int, Json]) -> Json:
    def content(kind: Any) -> Json:
        if kind in (Download, Text):
            return {"content": {_NOT_JSON[kind]: {}}}
        return {"content": {"application/json": {"schema": schema_of[id(kind)]}}}

    responses = {
        str(status): {"description": "Success"} | (content(route.reply) if _has_body(route, status) else {})
        for status in route.statuses
    }
    in_path = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string", "minLength": 1}}
        for name in PARAMETER.findall(route.path)
    ]
    description = inspect.getdoc(route.handler) or ""
    return {
        "operationId": "_".join([route.method.lower(), *re.findall(r"\w+", PARAMETER.sub(r"by_\1", route.path))]),
        "tags": [route.handler.__module__.rpartition(".")[2]],
        "description": f"{description} Needs an admin's key." if route.access == "admin" else description,
        "security": [] if route.access == "public" else [{"volumeToken" if route.access == "volume" else "key": []}],
        "parameters": in_path + (_in_query(route.query) if route.query else []),
        "responses": responses | {"default": {"description": "Failure"} | content(Error)},
    } | ({"requestBody": content(route.body)} if route.body else {})


def _has_body(route: Route, status: int) -> bool:
    return status != 204 and route.reply not in (None, type(None))


def _in_query(shape: type) -> list[Json]:
    schema = msgspec.json.schema(shape)["$defs"][shape.__name__]
    return [
        {"name": name, "in": "query", "required": name in schema.get("required", ()), "schema": _never_null(field)}
        for name, field in schema["properties"].items()
    ]


def _never_null(schema: Json) -> Json:
    """In a query, None stands for a parameter that was left out."""
    match schema:
        case {"anyOf": [dict(given), {"type": "null"}]}:
            return given
    return schema
