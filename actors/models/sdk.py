"""An official SDK client as the transport: it signs in and routes, and the wire codec does the rest."""

import sys
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import msgspec

from repertory.codecs.errors import (
    AuthError,
    DefinitionError,
    MalformedReplyError,
    ModelError,
    TransportError,
    describe,
)
from repertory.codecs.wire.errors import error_from
from repertory.runtime.http import CONNECT_TIMEOUT, BodyReader, Response

# For each wire format: its SDK, its resource there, and the array of messages in its body.
_APIS = {
    "chat": ("openai", "chat.completions", "messages"),
    "responses": ("openai", "responses", "input"),
    "messages": ("anthropic", "messages", "messages"),
}
_ROUTING = ("model", "max_tokens", "stream")  # what an SDK reads, or moves into the URL


class SdkTransport:
    """The client stays its owner's to close."""

    def __init__(self, client: Any, wire: str, timeout: float) -> None:
        package, resource, self._array = _APIS[wire]
        if (package, "AsyncAPIClient") not in _ancestors(client):
            raise DefinitionError(
                f"client= takes an async client of the {package} SDK, not {type(client).__name__}"
            )
        self._sdk = sys.modules[package]
        self._client = client
        timeouts = self._sdk.Timeout(timeout, connect=min(CONNECT_TIMEOUT, timeout), pool=None)
        self._resource = attrgetter(resource)(client.with_options(max_retries=0, timeout=timeouts))

    @property
    def key(self) -> str:
        return str(getattr(self._client, "api_key", None) or "")

    async def post(self, body: bytes, on_chunk: Callable[[bytes], None] | None) -> Response:
        fields = msgspec.json.decode(body)
        named = {name: fields.pop(name) for name in _ROUTING if name in fields}
        named[self._array] = []
        reader = None
        try:
            # As `extra_body`, the fields go out unchanged, also those that this SDK release does not know.
            async with self._resource.with_streaming_response.create(**named, extra_body=fields) as response:
                reader = BodyReader(response.status_code, response.headers, on_chunk)
                if "amazon.eventstream" in response.headers.get("content-type", ""):
                    async for event in await response.parse():
                        reader.take(
                            b"data: %b\n\n"
                            % event.model_dump_json(exclude_unset=True, warnings=False).encode()
                        )
                else:
                    async for chunk in response.iter_bytes():
                        reader.take(chunk)
                return reader.response()
        except ModelError:
            raise
        except self._sdk.APIStatusError as error:
            if error.status_code == 200:  # an error event in Bedrock's stream
                raise error_from(error.body) from None
            return Response(error.status_code, error.response.headers, error.response.content)
        except Exception as error:
            if reader and reader.streaming and _cut_short(error):
                return reader.response()  # the reader of a stream knows best whether it had all of it
            raise self._failure(error, reading=reader is not None) from error

    def _failure(self, error: Exception, reading: bool) -> ModelError:
        """Sign-in libraries and HTTP clients are not ours to import, so their errors are known by name."""
        message = f"the SDK client raised {describe(error)}"
        if isinstance(error, self._sdk.APIConnectionError | OSError) or _is(error, "TransportError"):
            return TransportError(message)
        if _is(
            error, "CredentialsError", "GoogleAuthError", "ClientAuthenticationError", "NoCredentialsError"
        ):
            return AuthError(message)
        return (
            MalformedReplyError(message)
            if reading and not isinstance(error, ImportError)
            else ModelError(message)
        )


def _ancestors(value: object) -> set[tuple[str, str]]:
    return {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(value).__mro__}


def _cut_short(error: Exception) -> bool:
    return any(_is(cause, "RemoteProtocolError") for cause in (error, error.__cause__))


def _is(error: BaseException | None, *names: str) -> bool:
    return any(name in names for _, name in _ancestors(error))
