"""A workflow's state type: which fields it has, how each merges, and stored fields as that type."""

import dataclasses
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import msgspec

from repertory.codecs.errors import DefinitionError, InputError
from repertory.codecs.shapes import Shape
from repertory.codecs.values import plain
from repertory.codecs.workflow import NO_CHANGE, Change

_REPLACE = "="  # after a field's name in updates: replace it, however it merges otherwise
_NOT_UPDATES = "it must be a dict of updates or None, not {}"


class Fields:
    """Fields are stored as JSON data under their attribute names."""

    def __init__(self, kind: type, append: Collection[str], merge: Collection[str]) -> None:
        self.kind = kind
        self._encoded = _encoded_names(kind)
        self._is_pydantic = hasattr(kind, "model_fields")
        self._renames = any(name != encoded for name, encoded in self._encoded.items())
        self._shape = Shape(kind, "a workflow's state")
        self._append, self._merge = self.known(append), self.known(merge)
        if both := self._append & self._merge:
            raise DefinitionError(f"field {min(both)!r} cannot be in both append= and merge=")
        self._check_types(self._append, "array", "list")
        self._check_types(self._merge, "object", "dict")

    def known(self, names: Collection[str]) -> frozenset[str]:
        if stray := names_in(names) - self._encoded.keys():
            raise DefinitionError(self._no_such_field(min(stray)))
        return names_in(names)

    def load(self, fields: dict[str, Any]) -> Any:
        """A state that shares nothing with `fields`, or an `InputError`."""
        if self._renames:
            fields = {self._encoded[name]: value for name, value in fields.items() if name in self._encoded}
        return self._shape.load(fields)

    def initial(self, message: Any) -> dict[str, Any]:
        if isinstance(message, self.kind):
            message = {name: getattr(message, name) for name in self._encoded}
        if not isinstance(message, Mapping):
            raise InputError(f"a workflow takes a dict of {self.kind.__name__}'s fields, not {message!r:.80}")
        if stray := [name for name in message if name not in self._encoded]:
            raise InputError(self._no_such_field(stray[0]))
        fields = self._plain(dict(message), "the message")
        self.load(fields)
        return fields

    def defaults(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Values for the fields that are missing. Stored, a default such as a new id stays the same."""
        state = self.load(fields)
        missing = {name: getattr(state, name) for name in self._encoded if name not in fields}
        return self._plain(missing, "a field's default") if missing else {}

    def stored(self, updates: Any) -> dict[str, Any] | None:
        """What users' code returned, as JSON data."""
        if updates is None:
            return None
        if not isinstance(updates, dict):
            raise InputError(_NOT_UPDATES.format(type(updates).__name__))
        return self._plain(updates, "it")

    def change(self, updates: Any) -> Change:
        if updates is None or updates == {}:
            return NO_CHANGE
        if type(updates) is not dict:  # given by a person, while no definition was there to check it
            raise InputError(_NOT_UPDATES.format(type(updates).__name__))
        change = Change({}, {}, {})
        for key, value in updates.items():
            name = key.removesuffix(_REPLACE)
            if name not in self._encoded:
                raise InputError(self._no_such_field(name))
            if key in self._append:
                change.appended[name] = _of_type(list, name, value)
            elif key in self._merge:
                change.merged[name] = _of_type(dict, name, value)
            else:
                change.replaced[name] = value
        return change

    def _plain(self, values: dict[str, Any], what: str) -> dict[str, Any]:
        """Pydantic will read them, so it writes what it spells differently: bytes, paths, URLs."""
        if self._is_pydantic:
            from pydantic_core import to_jsonable_python

            try:
                values = to_jsonable_python(
                    values, by_alias=True, round_trip=True, fallback=partial(plain, what=what)
                )
            except ValueError as error:
                raise InputError(f"{what} is not JSON data: {error}") from None
        data: dict[str, Any] = plain(values, what)
        return data

    def _check_types(self, names: Collection[str], json_type: str, called: str) -> None:
        properties = self._shape.schema.get("properties", {})
        for name in sorted(names):
            if properties.get(self._encoded[name], {}).get("type", json_type) != json_type:
                raise DefinitionError(f"field {name!r} is not a {called}, so updates cannot add to it")

    def _no_such_field(self, name: Any) -> str:
        return f"{self.kind.__name__} has no field {name!r:.80}; it has: {', '.join(self._encoded) or 'none'}"


def names_in(names: Collection[str]) -> frozenset[str]:
    return frozenset([names] if isinstance(names, str) else names)


def _of_type(kind: type, name: str, value: Any) -> Any:
    if type(value) is not kind:
        raise InputError(
            f"an update of {name!r} adds to it, so it must be a {kind.__name__}, not {value!r:.80}"
        )
    return value


def _encoded_names(kind: Any) -> dict[str, str]:
    if isinstance(kind, type):
        if issubclass(kind, msgspec.Struct):
            return {field.name: field.encode_name for field in msgspec.structs.fields(kind)}
        if dataclasses.is_dataclass(kind):
            return {field.name: field.name for field in dataclasses.fields(kind)}
        if hasattr(kind, "model_fields"):
            return {name: name for name in kind.model_fields}
    raise DefinitionError(f"a workflow's state is a dataclass, Struct or Pydantic model, not {kind!r:.80}")
