"""Providers' error bodies, in their own wording, as typed errors."""

import json

import pytest
from provider_kit import WIRES

from repertory.codecs.errors import (
    AuthError,
    ContextLengthError,
    ModelError,
    ModelRefusalError,
    RateLimitError,
    TransportError,
)
from repertory.codecs.wire import wire_named


def error(status, body):
    return wire_named("chat").error(status, json.dumps(body).encode())


LIMIT = "This model's maximum context length is 8192 tokens"


@pytest.mark.parametrize(
    ("message", "tokens"),
    [
        (f"{LIMIT}. However, your messages resulted in 9000 tokens.", 9000),
        (
            f"{LIMIT}. However, you requested 9000 tokens (8000 in the messages, 1000 in the completion).",
            9000,
        ),
        (
            f"'max_tokens' is too large: 500. {LIMIT} and your request has 9000 input tokens",
            9000,
        ),
        (
            f"{LIMIT}. However, you requested 5 output tokens and your prompt contains at least 9000",
            9000,
        ),
        (
            "This endpoint's maximum context length is 8192 tokens. However, you requested about 9000",
            9000,
        ),
        (
            "Input tokens exceed the configured limit of 8,192 tokens. Your messages resulted in 9,000",
            9000,
        ),
        ("prompt is too long: 9000 tokens > 8192 maximum", 9000),
        ("input length and `max_tokens` exceed context limit: 8000 + 1000 > 8192", 8000),
        ("The input token count (9000) exceeds the maximum number of tokens allowed (8192).", 9000),
        ("The input token count exceeds the maximum number of tokens allowed 8192.", None),
    ],
)
def test_overflow_with_its_numbers(message, tokens):
    for body in ({"error": {"message": message}}, [{"error": {"message": message}}], {"message": message}):
        found = error(400, body)
        assert type(found) is ContextLengthError
        assert (found.details["window"], found.details.get("tokens")) == (8192, tokens)


@pytest.mark.parametrize(
    ("status", "body", "kind"),
    [
        (400, "the input length exceeds the context length", ContextLengthError),
        (400, {"message": "Input is too long for requested model."}, ContextLengthError),
        (400, {"message": "Provider returned error", "metadata": {"raw": LIMIT}}, ContextLengthError),
        (429, {"code": "rate_limit_exceeded", "message": "Request too large for gpt-4o"}, ContextLengthError),
        (429, {"code": "insufficient_quota"}, AuthError),
        (429, {"message": "You exceeded your current quota", "status": "RESOURCE_EXHAUSTED"}, RateLimitError),
        (429, {"type": "rate_limit_error", "message": "reduce the maximum prompt length"}, RateLimitError),
        (400, {"type": "invalid_request_error", "message": "Your credit balance is too low"}, AuthError),
        (400, {"message": "API key not valid."}, AuthError),
        (400, {"code": "content_filter"}, ModelRefusalError),
        *[(status, "no", AuthError) for status in (401, 402, 403)],
        *[(status, "no", ModelError) for status in (400, 404, 422, 501)],
        *[(status, "no", TransportError) for status in (408, 409, 500, 503, 529)],
    ],
)
def test_kinds(status, body, kind):
    found = error(status, {"error": body})
    assert (type(found), found.details["status"]) == (kind, status)


def test_refused_reasoning_is_marked():
    message = "messages.1.content.0: Invalid `signature` in `thinking` block"
    assert error(400, {"error": {"message": message}}).details["stale_reasoning"]


@pytest.mark.parametrize("wire", WIRES)
def test_an_error_inside_a_200(wire):
    with pytest.raises(RateLimitError, match="slow down"):
        wire_named(wire).reply(b'{"error":{"code":429,"message":"slow down"}}', "p")


def test_a_page_of_html_gives_one_short_line():
    text = str(wire_named("chat").error(502, b"<h1>Bad\r\n\x1b[2Jgateway\xff</h1>" * 10_000))
    assert "gateway" in text and text.isprintable() and len(text) < 1100
