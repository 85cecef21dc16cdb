"""An agent's `output_type`: its schema for the provider, and the check of what comes back."""

from typing import Any

import msgspec

from repertory.codecs.errors import InputError, OutputError
from repertory.codecs.shapes import Shape

_WRAPPER = "response"  # schema modes want an object at the root


class OutputType:
    def __init__(self, hint: Any, owner: str) -> None:
        self._shape = Shape(hint, f"the output_type of {owner}")
        self.schema = schema = dict(self._shape.schema)
        self._wrapped = schema.get("type") != "object"
        if self._wrapped:
            definitions = {"$defs": schema.pop("$defs")} if "$defs" in schema else {}
            self.schema = {"type": "object", "properties": {_WRAPPER: schema}, "required": [_WRAPPER]}
            self.schema |= definitions

    def read(self, text: str) -> Any:
        """A reply as the data to store, or an `InputError` for the model to read."""
        try:
            data = msgspec.json.decode(unfenced(text))
        except (msgspec.DecodeError, RecursionError) as error:
            raise InputError(f"it is not JSON ({error})") from None
        if self._wrapped and type(data) is dict and list(data) == [_WRAPPER]:
            data = data[_WRAPPER]
        return self._shape.dump(self._shape.load(data), "the output")

    def load(self, data: Any) -> Any:
        try:
            return self._shape.load(data)
        except InputError as error:
            raise OutputError(f"the stored output does not fit today's output_type: {error}") from None


def unfenced(text: str) -> str:
    """`text` without the Markdown code fence that models like to put around JSON."""
    text = text.strip()
    if text.startswith("```") and text.endswith("```"):
        return text[3:-3].removeprefix("json")
    return text
