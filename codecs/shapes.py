"""A Python type as JSON Schema, and JSON data as that type. Pydantic's types are left to Pydantic."""

import dataclasses
import sys
import typing
from typing import Annotated, Any

import msgspec

from repertory.codecs.errors import DefinitionError, InputError
from repertory.codecs.values import plain


class Shape:
    def __init__(self, hint: Any, what: str, dumped: bool = True) -> None:
        self.hint = hint
        self._adapter: Any = None
        try:
            if "pydantic" in sys.modules and _needs_pydantic(hint, set()):
                self._adapter = sys.modules["pydantic"].TypeAdapter(hint)
                schema = self._adapter.json_schema()
            else:
                schema = msgspec.json.schema(hint)
        except Exception as error:
            raise DefinitionError(f"{what} has a type that JSON cannot describe, {hint!r}: {error}") from None
        self.schema: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(_unwrap(schema)))
        if dumped and b'"writeOnly":true' in msgspec.json.encode(self.schema):  # how Pydantic marks one
            raise DefinitionError(f"{what} holds a secret, which would be stored as asterisks; use deps")
        if typing.get_origin(hint) is Annotated and (
            notes := [n for n in hint.__metadata__ if type(n) is str]
        ):
            self.schema["description"] = " ".join(notes)

    @property
    def definitions(self) -> dict[str, Any]:
        return dict(self.schema.get("$defs", {}))

    def prefixed(self, prefix: str) -> dict[str, Any]:
        """The schema with its definitions renamed, so that it can stand beside another's."""
        text = msgspec.json.encode(self.schema).decode().replace('"#/$defs/', f'"#/$defs/{prefix}')
        schema = msgspec.json.decode(text)
        return {**schema, "$defs": {prefix + title: each for title, each in schema["$defs"].items()}}

    def load(self, data: Any) -> Any:
        """A value of the type that shares nothing with `data`, or an `InputError` that says why not."""
        try:
            if self._adapter is not None:
                return self._adapter.validate_json(msgspec.json.encode(data), by_alias=True, by_name=True)
            return msgspec.convert(msgspec.to_builtins(data), self.hint, strict=False, str_keys=True)
        except Exception as error:  # validators are users' code, and may raise anything
            raise InputError(_explain(error)) from None

    def dump(self, value: Any, what: str) -> Any:
        """The JSON data from which `load` makes `value` again."""
        if self._adapter is not None:
            value = self._adapter.dump_python(value, mode="json", round_trip=True, by_alias=False)
        return plain(value, what)


def _explain(error: Exception) -> str:
    if type(error).__module__.startswith("pydantic") and hasattr(error, "errors"):
        found = [(".".join(map(str, each["loc"])), each["msg"]) for each in error.errors()]
        return "; ".join(f"{message} - at `$.{path}`" if path else message for path, message in found)
    return str(error)


def _unwrap(schema: dict[str, Any]) -> dict[str, Any]:
    """Providers want the root's own type at the root, not a reference to it."""
    reference = schema.get("$ref")
    if reference is None:
        return schema
    name, definitions = reference.rpartition("/")[2], dict(schema["$defs"])
    root = definitions[name]
    if f'"{reference}"'.encode() not in msgspec.json.encode(definitions):
        del definitions[name]
    rest = {key: value for key, value in schema.items() if key not in ("$ref", "$defs")}
    return {**root, **rest, **({"$defs": definitions} if definitions else {})}


def _needs_pydantic(hint: Any, seen: set[int]) -> bool:
    if id(hint) in seen:
        return False
    seen.add(id(hint))
    owner = hint if isinstance(hint, type) else type(hint)
    if hasattr(owner, "__pydantic_validator__") or owner.__module__.startswith(
        ("pydantic", "annotated_types")
    ):
        return True
    inner = typing.get_args(hint)
    if isinstance(hint, type) and (dataclasses.is_dataclass(hint) or hasattr(hint, "__required_keys__")):
        inner = tuple(typing.get_type_hints(hint, include_extras=True).values())
    return any(_needs_pydantic(each, seen) for each in inner)
