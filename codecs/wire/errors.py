"""Providers' errors as ours. Gateways mix the vendors' shapes, so every wire format reads them all."""

import json
import re
from typing import Any

from repertory.codecs.errors import (
    AuthError,
    ContextLengthError,
    ModelError,
    ModelRefusalError,
    RateLimitError,
    TransportError,
)
from repertory.codecs.text import clean_text

_MAX_BODY = 64 * 1024
_MAX_MESSAGE = 1000

_KINDS: dict[type[ModelError], str] = {
    ContextLengthError: "context_length_exceeded exceed_context_size_error request_too_large",
    AuthError: "authentication_error billing_error billing_hard_limit_reached billing_not_active "
    "insufficient_quota invalid_api_key permission_error",
    ModelRefusalError: "bio_policy content_filter content_policy_violation cyber_policy "
    "image_content_policy_violation invalid_prompt misalignment_policy_violation",
    RateLimitError: "rate_limit_error rate_limit_exceeded throttlingException",
}
_LASTING = ("data_residency", "empty_", "image_", "invalid_", "not_found", "unsupported_", "validation")
_NO_CREDIT = re.compile(r"credit balance|insufficient (balance|credit)|api key not valid|valid api key", re.I)
_OVERFLOW = re.compile(
    r"(prompt|input) is too long|prompt too long|maximum (context|prompt|model) length"
    r"|exceed\w* (the )?(available |model's |max )?context|input token count .{0,20}exceeds"
    r"|context length is only|input tokens exceed|reduce the length of the messages"
    r"|(longer|larger) than the (model's|max) context|exceeds (the )?maximum (allowed|input) length"
    r"|exceeded model token limit|prompt token count of",
    re.I,
)
_STALE_REASONING = re.compile(
    r"signature.{1,6}in.{1,3}thinking|thought.signature|encrypted content.{0,80}(verified|decrypted)", re.I
)
_NUMBERS = {
    "window": re.compile(
        r"(?:(?:context|prompt|model) (?:length|size|window)(?: is| is only| of)? \(?|tokens allowed \(?"
        r"|limit of |\d(?: tokens)? > )(\d{1,12})"
    ),
    "tokens": re.compile(
        r"(?:too long: |resulted in |requested (?:about )?(?!\d+ output)|request (?:has |contains |\()"
        r"|token count \(|context limit: |\(length |contains at least |[Yy]ou passed )(\d{1,12})"
    ),
}


def provider_error(status: int, body: bytes) -> ModelError:
    text = body[:_MAX_BODY].decode(errors="replace")
    try:
        return error_from(json.loads(text), status)
    except (ValueError, RecursionError):
        return error_from(text, status)


def error_from(value: Any, status: int = 200) -> ModelError:
    """`value` is an error body or the error inside one. With status 200 it came within a reply."""
    fields = _fields(value)
    message = _message(fields)
    labels = {label for key in ("code", "type") if isinstance(label := fields.get(key), str)}
    if status == 200 and type(code := fields.get("code")) is int and 400 <= code < 600:
        status = code
    kind = _kind(status, labels, message)
    details: dict[str, Any] = {} if status == 200 else {"status": status}
    if kind is ContextLengthError:
        for name, key in (("window", "n_ctx"), ("tokens", "n_prompt_tokens")):
            if type(count := fields.get(key)) is int and 0 < count < 2**40:
                details[name] = count
            elif found := _NUMBERS[name].search(re.sub(r"(?<=\d),(?=\d{3})", "", message)):
                details[name] = int(found[1])
    elif kind is ModelError and _STALE_REASONING.search(message):
        details["stale_reasoning"] = True  # the same request without its opaque blocks should pass
    lead = "the provider reported an error" if status == 200 else f"the provider answered {status}"
    return kind(f"{lead}: {message or ', '.join(sorted(map(_printable, labels))) or 'no reason'}", **details)


def _fields(value: Any) -> dict[str, Any]:
    if isinstance(value, list) and value:  # Gemini
        value = value[0]
    if isinstance(value, dict) and value.get("error"):
        inner = value["error"]
        value = inner if isinstance(inner, dict) else {"message": inner} | value
    return value if isinstance(value, dict) else {"message": value}


def _message(fields: dict[str, Any]) -> str:
    message = str(fields.get("message") or fields.get("detail") or "")
    metadata = fields.get("metadata")
    if isinstance(metadata, dict) and metadata.get("raw"):  # OpenRouter wraps its upstream's error
        message += f": {metadata['raw']}"
    return _printable(message)


def _printable(text: str) -> str:
    return re.sub(r"[\x01-\x20\x7f-\x9f]+", " ", clean_text(text[:_MAX_MESSAGE])).strip()


def _kind(status: int, labels: set[str], message: str) -> type[ModelError]:
    # OpenAI says 429 to one request that is larger than a whole minute's allowance.
    if status == 413 or message.startswith("Request too large"):
        return ContextLengthError
    for kind, names in _KINDS.items():
        if labels.intersection(names.split()):
            return kind
    if status in (401, 402, 403) or _NO_CREDIT.search(message):
        return AuthError
    if status == 429:
        return RateLimitError
    if _OVERFLOW.search(message):
        return ContextLengthError
    if status == 200:
        lasting = any(label.startswith(_LASTING) for label in labels)
        return ModelError if lasting else TransportError
    return TransportError if status in (408, 409) or (status >= 500 and status != 501) else ModelError
