"""Hypothesis strategies for what users say and models answer. They need the `testing` extra."""

import json
from collections.abc import Sequence
from typing import Any

from hypothesis import strategies as st

from repertory.actors.agent.tools import Tool, tool
from repertory.codecs import errors
from repertory.codecs.messages import Call, Opaque, Reply, Text
from repertory.codecs.text import clean_text

_AWKWARD = ["", " ", "\0", "\ud800", '"\\', "\n\n", "{}", "\U0001f600", "long " * 1000]
_BAD_ARGUMENTS = ["", '{"a":', "[]", "{'a': 1}", "null", '{"a": NaN}', '{"a": "\\ud800"}', '{"a": 1e999}']
_FAILURES = (errors.TransportError, errors.RateLimitError, errors.MalformedReplyError, errors.AuthError)
_OF_TYPE: dict[str, st.SearchStrategy[Any]] = {
    "string": st.text(max_size=20),
    "integer": st.integers(-(2**63), 2**63 - 1),
    "number": st.floats(allow_nan=False, allow_infinity=False),
    "boolean": st.booleans(),
    "null": st.none(),
}


def texts() -> st.SearchStrategy[str]:
    """Among them the empty text, NUL, a lone surrogate, and one long enough to be stored as a blob."""
    return st.text(max_size=40) | st.sampled_from(_AWKWARD)


def json_values() -> st.SearchStrategy[Any]:
    return st.recursive(
        st.one_of(*_OF_TYPE.values()),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
        max_leaves=6,
    )


def tool_calls(tools: Sequence[Any], *, malformed: bool = True) -> st.SearchStrategy[Call]:
    """Calls with arguments of the right JSON types; if `malformed`, also broken ones and unknown tools."""
    specs = [(each if isinstance(each, Tool) else tool(each)).spec for each in tools]
    choices = [
        st.builds(Call, st.just(""), st.just(spec.name), _fitting(spec.parameters).map(json.dumps))
        for spec in specs
    ]
    if malformed:
        names = st.sampled_from([*(spec.name for spec in specs), "no_such_tool", "no such tool!", ""])
        choices.append(st.builds(Call, st.just(""), names, st.sampled_from(_BAD_ARGUMENTS)))
    return st.one_of(choices)


def model_replies(tools: Sequence[Any] = (), *, malformed: bool = True) -> st.SearchStrategy[Any]:
    """One reply for a `ScriptedModel`. If `malformed`: also empty, cut off, refused, or a model error."""
    parts: st.SearchStrategy[Any]
    parts = texts().map(clean_text).map(Text) | tool_calls(tools, malformed=malformed)
    if not malformed:
        return st.builds(Reply, st.lists(parts, min_size=1, max_size=3).map(tuple))
    parts |= st.builds(Opaque, st.just("another provider"), st.just("{}"), st.text(max_size=10))
    stops = st.sampled_from(["end", "end", "end", "length", "refusal"])
    replies = st.builds(Reply, st.lists(parts, max_size=4).map(tuple), stops)
    failures = st.sampled_from(_FAILURES).map(lambda kind: kind("a generated failure"))
    return st.integers(0, 4).flatmap(lambda draw: failures if draw == 4 else replies)


@st.composite
def conversations(draw: st.DrawFn, max_turns: int = 5) -> list[dict[str, Any]]:
    """A valid Chat Completions history, with parallel calls, as `ref.create` takes it."""
    messages: list[dict[str, Any]] = []
    for _ in range(draw(st.integers(0, max_turns))):
        messages.append({"role": "user", "content": draw(texts())})
        for count in draw(st.lists(st.integers(1, 3), max_size=2)):
            ids = [f"call_{len(messages)}_{index}" for index in range(count)]
            function = {"name": "earlier", "arguments": json.dumps({"value": draw(json_values())})}
            calls = [{"id": each, "type": "function", "function": function} for each in ids]
            messages.append({"role": "assistant", "content": None, "tool_calls": calls})
            for each in draw(st.permutations(ids)):
                messages.append({"role": "tool", "tool_call_id": each, "content": draw(texts())})
        messages.append({"role": "assistant", "content": draw(texts())})
    return messages


def _fitting(schema: dict[str, Any]) -> st.SearchStrategy[Any]:
    """It follows types, enums and unions. Bounds, patterns and references it leaves to the tool."""
    if "enum" in schema:
        return st.sampled_from(schema["enum"])
    if "anyOf" in schema:
        return st.one_of([_fitting(each) for each in schema["anyOf"]])
    if "properties" in schema:
        fields = {name: _fitting(each) for name, each in schema["properties"].items()}
        required = {name: fields.pop(name) for name in schema.get("required", ())}
        return st.fixed_dictionaries(required, optional=fields)
    if schema.get("type") == "array":
        return st.lists(_fitting(schema.get("items") or {}), max_size=3)
    return _OF_TYPE.get(str(schema.get("type")), json_values())
