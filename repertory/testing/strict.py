"""What a strict provider would refuse. It shares no code with the wire codecs that it checks."""

import hashlib
import json
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

# One step of a conversation: its kind, and the call id that it concerns.
Step = tuple[str, str]
_END: dict[str, Any] = {}


class _Refused(Exception):
    pass


def signature(reasoning: str, signer: str) -> str:
    return f"{signer}.{hashlib.sha256(json.dumps([signer, reasoning]).encode()).hexdigest()[:32]}"


def request_fault(wire_name: str, body: bytes, signer: str | None = None) -> str | None:
    """Why a strict provider would answer 400 to this request, or None.

    Reasoning must be signed by `signature`, and if `signer` is given, as that signer.
    """
    steps = {"chat": _chat, "responses": _responses, "messages": _messages}[wire_name]
    try:
        request = json.loads(body.decode(), parse_constant=_no_constant)
        _require(request["model"], "the request names no model")
        names = [_name(tool.get("function", tool)["name"]) for tool in request.get("tools", ())]
        _require(len(set(names)) == len(names), "two tools have one name")
        _check_pairs(list(steps(request, signer)))
    except _Refused as refusal:
        return str(refusal)
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        return f"the request is malformed: {error!r}"
    return None


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise _Refused(fault)


def _no_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def _name(name: str) -> str:
    _require(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name), f"the tool name {name!r} is not valid")
    return name


def _call(call_id: str, name: str, arguments: Any) -> Step:
    _require(re.fullmatch(r"[A-Za-z0-9_-]{1,40}", call_id), f"the call id {call_id!r} is not valid")
    _require(isinstance(arguments, dict), f"the arguments of call {call_id} are not a JSON object")
    _name(name)
    return "call", call_id


def _parsed(arguments: str) -> Any:
    try:
        return json.loads(arguments, parse_constant=_no_constant)
    except ValueError:
        return None


def _check_signed(reasoning: str, signed: str, signer: str | None) -> None:
    author = signed.rpartition(".")[0]
    _require(signer in (None, author), "a reasoning block comes from another provider")
    _require(signed == signature(reasoning, author), "a reasoning block was altered")


def _check_content(content: Any) -> None:
    texts = [content] if isinstance(content, str) else [block.get("text", "file") for block in content or ()]
    _require(texts and all(text.strip() for text in texts), "a message has empty content")


def _check_pairs(steps: list[Step]) -> None:
    _require(steps, "the request has no messages")
    seen: set[str] = set()
    waiting: dict[str, None] = {}
    answering = False
    for kind, call_id in [*steps, ("other", "")]:
        if kind == "result":
            _require(call_id in waiting, f"the result for {call_id} answers no call just before it")
            del waiting[call_id]
        elif waiting and (kind == "other" or answering):
            raise _Refused(f"call {next(iter(waiting))} has no result")
        if kind == "call":
            _require(call_id not in seen, f"the call id {call_id} is repeated")
            seen.add(call_id)
            waiting[call_id] = None
        answering = kind == "result"


def _chat(request: dict[str, Any], signer: str | None) -> Iterator[Step]:
    for message in request["messages"]:
        role = message["role"]
        _require(role in ("system", "developer", "user", "assistant", "tool"), f"{role!r} is not a role")
        if not message.get("tool_calls"):
            _check_content(message["content"])
        if role in ("user", "assistant", "tool"):
            yield ("result", message["tool_call_id"]) if role == "tool" else ("other", "")
        for detail in message.get("reasoning_details", ()):
            _check_signed(detail["text"], detail["signature"], signer)
        for call in message.get("tool_calls", ()):
            yield _call(call["id"], call["function"]["name"], _parsed(call["function"]["arguments"]))


def _responses(request: dict[str, Any], signer: str | None) -> Iterator[Step]:
    items = request["input"]
    items = [{"role": "user", "content": items}] if isinstance(items, str) else items
    for item, following in pairwise([*items, _END]):
        kind = item.get("type", "message")
        if kind == "function_call":
            yield _call(item["call_id"], item["name"], _parsed(item["arguments"]))
        elif kind == "function_call_output":
            yield "result", item["call_id"]
        elif kind == "reasoning":
            _check_signed(
                "".join(part["text"] for part in item["summary"]), item["encrypted_content"], signer
            )
            leads_on = following.get("type") in ("function_call", "reasoning")
            _require(leads_on or following.get("role") == "assistant", "a reasoning item leads to nothing")
        else:
            _require(kind == "message", f"an item has the unknown type {kind!r}")
            _check_content(item["content"])
            yield "said" if item["role"] == "assistant" else "other", ""


def _messages(request: dict[str, Any], signer: str | None) -> Iterator[Step]:
    _require(request["max_tokens"] > 0, "max_tokens must be positive")
    for message in request["messages"]:
        role, content = message["role"], message["content"]
        _require(role in ("user", "assistant"), f"{role!r} is not a role")
        _check_content(content)
        blocks = [{"type": "text"}] if isinstance(content, str) else content
        _require("thinking" not in blocks[-1]["type"], "a message ends in a reasoning block")
        if role == "assistant":
            yield "other", ""
        for block in blocks:
            kind = block["type"]
            if role == "assistant" and kind == "tool_use":
                yield _call(block["id"], block["name"], block["input"])
            elif role == "assistant" and kind == "thinking":
                _check_signed(block["thinking"], block["signature"], signer)
            elif role == "user" and kind == "tool_result":
                _check_content(block["content"])
                yield "result", block["tool_use_id"]
            else:
                _require(kind in ("text", "image", "document"), f"a {role} message holds a {kind!r} block")
                yield "said" if role == "assistant" else "other", ""
        if role == "user":  # every result belongs in the one message after its call
            yield "other", ""
