"""The OpenAPI document, made from the table of operations and the types that they decode and encode."""

from functools import partial
from importlib.metadata import version
from typing import Any

import msgspec

from repertory import api
from repertory.server.operations import OF_AN_ADDRESS, OF_THE_SYSTEM, Events, Operation
from repertory.server.responses import EXECUTION_FAILED, STATUSES

_TEXT = {"type": "string"}
_REFUSED = {"$ref": "#/components/responses/Refused"}
_ADDRESS = {
    "name": "address",
    "in": "path",
    "required": True,
    "description": "`definition-name/any-id`, percent-encoded. Its slashes may also be left as they are.",
    "schema": _TEXT,
}
_KEY = {"name": "Idempotency-Key", "in": "header", "description": "The same as `key`.", "schema": _TEXT}
_LAST_ID = {"name": "Last-Event-ID", "in": "header", "description": "Replaces `after`.", "schema": _TEXT}
_EVENTS = (
    "Server-sent events. The `data` of each is an `Event`, whose `type` is the event's name. "
    "The last is `end`, or `error` with a `Refusal`."
)
_ANSWERS = (
    "The headers come once every call has reached the system, in order. "
    "Then comes an `Answer` a line, as each is ready. Empty lines keep the connection alive."
)


def document(prefix: str) -> dict[str, Any]:
    operations = [*OF_THE_SYSTEM.values(), *OF_AN_ADDRESS.values()]
    types = [api.Refusal, api.Answer, list[api.Call], api.any_event()]
    types += [kind for each in operations for kind in (each.arguments, each.answer) if kind is not Events]
    schemas, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    schema_of = dict(zip(types, schemas, strict=True))
    path_item = partial(_path_item, schema_of, components)
    lines = {"description": _ANSWERS, "content": {"application/x-ndjson": {"schema": _TEXT}}}
    batch = {
        "operationId": "batch",
        "summary": f"Start up to {api.MAX_BATCH} operations on addresses, in order",
        "requestBody": _json(schema_of[list[api.Call]], required=True),
        "responses": {"200": lines, "default": _REFUSED},
    }
    codes = ", ".join(f"{status} `{kind.code}`" for kind, status in STATUSES.items())
    codes += f"; {EXECUTION_FAILED} for an execution that failed or was cancelled; 500 for any other."
    return {
        "openapi": "3.1.0",
        "info": {"title": "Repertory", "version": version("repertory")},
        "servers": [{"url": prefix or "/"}],
        "security": [{"token": []}],
        "paths": {
            **{f"/api/{name}": path_item(each) for name, each in OF_THE_SYSTEM.items()},
            **{
                f"/api/actors/{{address}}/{name}": path_item(each, _ADDRESS)
                for name, each in OF_AN_ADDRESS.items()
            },
            "/api/batch": {"post": batch},
        },
        "components": {
            "schemas": components | {"Event": schema_of[api.any_event()]},
            "responses": {"Refused": _json(schema_of[api.Refusal], description=codes)},
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _path_item(
    schema_of: dict[Any, dict[str, Any]],
    components: dict[str, Any],
    operation: Operation,
    *parameters: dict[str, Any],
) -> dict[str, Any]:
    item: dict[str, Any] = {"operationId": operation.name, "summary": operation.summary}
    arguments = components[schema_of[operation.arguments]["$ref"].rpartition("/")[2]]
    item["parameters"] = [*parameters, *_parameters(operation, arguments)]
    if operation.writes:
        item["requestBody"] = _json(schema_of[operation.arguments], required=bool(arguments["required"]))
    if operation.answer is Events:
        answer = {"description": _EVENTS, "content": {"text/event-stream": {"schema": _TEXT}}}
    else:
        answer = _json(schema_of[operation.answer], description="Done.")
    return {operation.method.lower(): item | {"responses": {"200": answer, "default": _REFUSED}}}


def _parameters(operation: Operation, arguments: dict[str, Any]) -> list[dict[str, Any]]:
    if operation.writes:
        return [_KEY] if "key" in arguments["properties"] else []
    query = [
        {"name": name, "in": "query", "required": name in arguments["required"], "schema": schema}
        for name, schema in arguments["properties"].items()
    ]
    return [*query, _LAST_ID] if operation.answer is Events else query


def _json(schema: dict[str, Any], **fields: Any) -> dict[str, Any]:
    return {**fields, "content": {"application/json": {"schema": schema}}}
