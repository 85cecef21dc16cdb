"""Output schemas in the subsets of JSON Schema that providers can enforce."""

from typing import Any, NamedTuple

Schema = dict[str, Any]


class Dialect(NamedTuple):
    keywords: frozenset[str]
    formats: frozenset[str]
    optional_properties: bool
    recursion: bool


_NOTES = frozenset({"$comment", "$schema", "default", "deprecated", "discriminator", "examples"})
_SHAPES = frozenset({"$ref", "anyOf", "type", "enum", "const"})
_CORE = _SHAPES | {"$defs", "additionalProperties", "description", "format", "items", "properties"}
_CORE |= {"required", "title"}
_BOUNDS = {"exclusiveMaximum", "exclusiveMinimum", "maxItems", "maximum", "minItems", "minimum", "multipleOf"}
_FORMATS = frozenset({"date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uuid"})

OPENAI = Dialect(_CORE | _BOUNDS, _FORMATS, optional_properties=False, recursion=True)
ANTHROPIC = Dialect(_CORE, _FORMATS | {"uri"}, optional_properties=True, recursion=False)


class _Inexpressible(Exception):
    pass


def rooted(schema: Schema) -> Schema:
    """The same schema with an object at its root, where the root was a reference."""
    target = schema.get("$defs", {}).get(str(schema.get("$ref")).removeprefix("#/$defs/"))
    if target is None:
        return schema
    return {key: value for key, value in (target | schema).items() if key != "$ref"}


def strict(schema: Schema, dialect: Dialect) -> Schema | None:
    """The schema with its objects closed to undeclared keys, or None if it would take more than that."""
    root = rooted(schema)
    definitions = root.get("$defs", {})
    closed: dict[str, Schema | None] = {}  # None while a definition is being walked

    def follow(reference: str) -> None:
        name = reference.removeprefix("#/$defs/")
        if name not in definitions:
            raise _Inexpressible
        if name not in closed:
            closed[name] = None
            closed[name] = close(definitions[name])
        elif closed[name] is None and not dialect.recursion:
            raise _Inexpressible

    def close(given: Any) -> Schema:
        if not isinstance(given, dict):
            raise _Inexpressible
        node = {key: value for key, value in given.items() if key not in _NOTES and key != "$defs"}
        if not _fits(node, dialect):
            raise _Inexpressible
        if "$ref" in node:
            follow(node["$ref"])
            return node if len(node) == 1 else {"anyOf": [{"$ref": node.pop("$ref")}], **node}
        if "properties" in node:
            node["properties"] = {name: close(child) for name, child in sorted(node["properties"].items())}
            node.setdefault("required", [])
            node["additionalProperties"] = False
        if "items" in node:
            node["items"] = close(node["items"])
        if "anyOf" in node:
            node["anyOf"] = [close(child) for child in node["anyOf"]]
        if "type" not in node and "enum" in node and all(isinstance(item, str) for item in node["enum"]):
            node["type"] = "string"
        if not node.keys() & {"type", "anyOf"}:
            raise _Inexpressible
        return node

    try:
        result = close(root)
    except _Inexpressible:
        return None
    return result | {"$defs": closed} if closed else result


def _fits(node: Schema, dialect: Dialect) -> bool:
    if not node.keys() <= dialect.keywords or ("format" in node and node["format"] not in dialect.formats):
        return False
    if "$ref" in node:
        return node.keys() <= {"$ref", "description", "title"}
    kinds = node.get("type", ())
    if "array" in kinds and "items" not in node:
        return False
    if "object" not in kinds:
        return True
    if "properties" not in node or node.get("additionalProperties", False) is not False:
        return False  # a mapping: closing it would leave only {}
    required, declared = set(node.get("required", ())), set(node["properties"])
    return required <= declared if dialect.optional_properties else required == declared


def openai_format(schema: Schema) -> Schema:
    closed = strict(schema, OPENAI)
    return {"name": "output", "schema": closed or rooted(schema), "strict": closed is not None}
