"""A reply as each API's server would write it: a whole body, and the events of a stream."""

import json
from collections.abc import Callable
from typing import Any

from repertory.actors.models.scripted import words
from repertory.codecs.messages import Call, Opaque, Reply, Text
from repertory.testing.strict import signature

Json = dict[str, Any]
Written = tuple[Json, list[Json]]


def _halves(text: str) -> list[str]:
    return [text[: len(text) // 2], text[len(text) // 2 :]]


def _chat(reply: Reply, model: str, signer: str) -> Written:
    message: Json = {"role": "assistant", "content": None}
    deltas = [dict(message)]
    for part in reply.parts:
        if isinstance(part, Text):
            field = "refusal" if reply.stop == "refusal" else "content"
            message[field] = (message.get(field) or "") + part.text
            deltas += [{field: word} for word in words(part.text)]
        elif isinstance(part, Opaque):
            details = message.setdefault("reasoning_details", [])
            detail = {"type": "reasoning.text", "index": len(details), "text": ""}
            signed = detail | {"signature": signature(part.text, signer)}
            details.append(signed | {"text": part.text})
            message["reasoning"] = message.get("reasoning", "") + part.text
            for word in words(part.text):
                deltas.append({"reasoning": word, "reasoning_details": [detail | {"text": word}]})
            deltas.append({"reasoning_details": [signed]})
        elif isinstance(part, Call):
            calls = message.setdefault("tool_calls", [])
            call = {"id": part.id, "type": "function", "function": {"name": part.name, "arguments": ""}}
            pieces: list[Json] = [
                call,
                *[{"function": {"arguments": half}} for half in _halves(part.arguments)],
            ]
            deltas += [{"tool_calls": [{"index": len(calls), **piece}]} for piece in pieces]
            calls.append(call | {"function": {"name": part.name, "arguments": part.arguments}})
    normal = "tool_calls" if "tool_calls" in message else "stop"
    finish = {"end": normal, "length": "length", "refusal": "content_filter"}[reply.stop]
    usage = {
        "prompt_tokens": reply.usage.input_tokens,
        "completion_tokens": reply.usage.output_tokens,
        "total_tokens": reply.usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": reply.usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": reply.usage.reasoning_tokens},
    }
    common = {"id": "chatcmpl-0", "object": "chat.completion.chunk", "created": 0, "model": model}
    events = [common | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
    events.append(common | {"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]})
    events.append(common | {"choices": [], "usage": usage})
    choice = {"index": 0, "message": message, "finish_reason": finish}
    return common | {"object": "chat.completion", "choices": [choice], "usage": usage}, events


def _responses(reply: Reply, model: str, signer: str) -> Written:
    response: Json = {"id": "resp_0", "object": "response", "created_at": 0, "model": model, "output": []}
    events: list[Json] = [{"type": "response.created", "response": response | {"status": "in_progress"}}]
    output: list[Json] = []
    for index, part in enumerate(reply.parts):
        item: Json
        if isinstance(part, Text):
            content: Json = {"type": "output_text", "text": part.text, "annotations": []}
            if reply.stop == "refusal":
                content = {"type": "refusal", "refusal": part.text}
            item = {"type": "message", "role": "assistant", "status": "completed", "content": [content]}
            kind, pieces = content["type"], words(part.text)
        elif isinstance(part, Opaque):
            summary = [{"type": "summary_text", "text": part.text}]
            item = {
                "type": "reasoning",
                "summary": summary,
                "encrypted_content": signature(part.text, signer),
            }
            kind, pieces = "reasoning_summary_text", words(part.text)
        elif isinstance(part, Call):
            item = {
                "type": "function_call",
                "call_id": part.id,
                "name": part.name,
                "arguments": part.arguments,
            }
            kind, pieces = "function_call_arguments", _halves(part.arguments)
        else:
            continue
        item["id"] = f"{item['type']}_{index}"
        output.append(item)
        where = {"output_index": index, "item_id": item["id"]}
        events += [{"type": f"response.{kind}.delta", "delta": piece, **where} for piece in pieces]
        events.append({"type": "response.output_item.done", "output_index": index, "item": item})
    reason = {"end": None, "length": "max_output_tokens", "refusal": "content_filter"}[reply.stop]
    response |= {
        "status": "incomplete" if reason else "completed",
        "incomplete_details": reason and {"reason": reason},
        "output": output,
        "usage": {
            "input_tokens": reply.usage.input_tokens,
            "output_tokens": reply.usage.output_tokens,
            "total_tokens": reply.usage.total_tokens,
            "input_tokens_details": {"cached_tokens": reply.usage.cached_tokens},
            "output_tokens_details": {"reasoning_tokens": reply.usage.reasoning_tokens},
        },
    }
    return response, [*events, {"type": f"response.{response['status']}", "response": response}]


def _input(arguments: str) -> Any:
    """Unstreamed, this API has no place for arguments that are not JSON but a string."""
    try:
        return json.loads(arguments or "{}")
    except ValueError:
        return arguments


def _messages(reply: Reply, model: str, signer: str) -> Written:
    usage = {
        "input_tokens": reply.usage.input_tokens - reply.usage.cached_tokens,
        "cache_read_input_tokens": reply.usage.cached_tokens,
        "output_tokens": 0,
    }
    message = {"id": "msg_0", "type": "message", "role": "assistant", "model": model, "usage": usage}
    events: list[Json] = [{"type": "message_start", "message": {**message, "content": []}}]
    blocks: list[Json] = []
    for index, part in enumerate(reply.parts):
        start: Json
        if isinstance(part, Text):
            start = {"type": "text", "text": ""}
            blocks.append(start | {"text": part.text})
            deltas = [{"type": "text_delta", "text": word} for word in words(part.text)]
        elif isinstance(part, Opaque):
            start, signed = (
                {"type": "thinking", "thinking": "", "signature": ""},
                signature(part.text, signer),
            )
            blocks.append(start | {"thinking": part.text, "signature": signed})
            deltas = [{"type": "thinking_delta", "thinking": word} for word in words(part.text)]
            deltas.append({"type": "signature_delta", "signature": signed})
        elif isinstance(part, Call):
            start = {"type": "tool_use", "id": part.id, "name": part.name, "input": {}}
            blocks.append(start | {"input": _input(part.arguments)})
            deltas = [{"type": "input_json_delta", "partial_json": half} for half in _halves(part.arguments)]
        else:
            continue
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    normal = "tool_use" if any(isinstance(part, Call) for part in reply.parts) else "end_turn"
    stop = {"stop_reason": {"end": normal, "length": "max_tokens", "refusal": "refusal"}[reply.stop]}
    details = {"thinking_tokens": reply.usage.reasoning_tokens}
    counted = {"output_tokens": reply.usage.output_tokens, "output_tokens_details": details}
    events += [{"type": "message_delta", "delta": stop, "usage": counted}, {"type": "message_stop"}]
    return {**message, **stop, "content": blocks, "usage": usage | counted}, events


WRITERS: dict[str, Callable[[Reply, str, str], Written]] = {
    "chat": _chat,
    "responses": _responses,
    "messages": _messages,
}


def event_chunks(wire_name: str, events: list[Json]) -> list[bytes]:
    if wire_name == "chat":
        return [f"data: {data}\n\n".encode() for data in [*map(json.dumps, events), "[DONE]"]]
    return [f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode() for event in events]


def events_until(events: list[Json], pieces: int) -> int:
    """How many events carry the first `pieces` pieces of content, or all of them if there are fewer."""
    ends = [0] + [index + 1 for index, event in enumerate(events) if _is_piece(event)]
    return ends[min(pieces, len(ends) - 1)]


def _is_piece(event: Json) -> bool:
    if "choices" not in event:
        kind: str = event["type"]
        return kind.endswith(".delta") or (
            kind == "content_block_delta" and "signature" not in event["delta"]
        )
    delta = event["choices"][0]["delta"] if event["choices"] else {}
    if "tool_calls" in delta:
        return "id" not in delta["tool_calls"][0]
    return any(map(delta.get, ("content", "refusal", "reasoning")))
