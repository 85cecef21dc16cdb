"""One attempt at a call to a model behind HTTP."""

import math
import os
import re
import time
from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar
from urllib.parse import SplitResult, unquote, urlsplit

from repertory.actors.models.base import Model, ModelRequest
from repertory.codecs.errors import AuthError, DefinitionError, InputError, ModelError
from repertory.codecs.messages import Call, Opaque, Reply, Setup, Text
from repertory.codecs.values import digest, plain
from repertory.codecs.wire import wire_named
from repertory.codecs.wire.rendering import RESERVED_SETTINGS, is_object
from repertory.runtime.http import Endpoint, Response

_LIMITS = ("max_output_tokens", "max_completion_tokens", "max_tokens")
_header_name = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII).fullmatch
_header_value = re.compile(r"[ -~]*").fullmatch


class RemoteModel(Model):
    """`timeout` is the seconds for which the server may be silent. `client` is an official SDK's."""

    vendor_url: ClassVar[str]
    path: ClassVar[str]
    key_variable: str
    url_variable: str

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float = 600.0,
        client: Any = None,
        settings: Mapping[str, Any] | None = None,
        max_concurrency: int | None = None,
    ) -> None:
        if not isinstance(name, str) or not name.strip():
            raise DefinitionError(f"a model's name must be a text that is not empty, not {name!r}")
        super().__init__(name, settings=_checked(settings or {}), max_concurrency=max_concurrency)
        if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
            raise DefinitionError(f"timeout must be a positive number of seconds, not {timeout!r}")
        if client is not None and (base_url or api_key or headers):
            raise DefinitionError("with client=, give the base URL, key and headers to the client")
        for header, value in (headers or {}).items():
            if not (_header_name(header) and isinstance(value, str) and _header_value(value)):
                raise DefinitionError(
                    f"the header {header!r} must have a plain name and printable ASCII text"
                )
        self._base_url, self._api_key, self._headers = base_url, api_key, dict(headers or {})
        self._timeout = timeout
        self._sdk = None
        if client is not None:
            from repertory.actors.models.sdk import SdkTransport

            self._sdk = SdkTransport(client, self.wire, timeout)
            self._base_url = str(client.base_url)
        if self._base_url:
            _split(self._base_url, "base_url")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    @cached_property
    def identity(self) -> object:
        account = (self._base_url, self._api_key, *self._headers.items(), self._sdk)
        return type(self), self.name, self.max_concurrency, account

    def key_headers(self, key: str) -> dict[str, str]:
        return {"Authorization": f"Bearer {key}"} if key else {}

    def default_url(self) -> str:
        return os.environ.get(self.url_variable) or self.vendor_url

    @cached_property
    def _url(self) -> SplitResult:
        return _split(self._base_url or self.default_url(), self.url_variable)

    @property
    def _at_vendor(self) -> bool:
        return self._url.hostname == urlsplit(self.vendor_url).hostname

    @cached_property
    def provider(self) -> str:  # type: ignore[override]
        host = self._url.netloc.rpartition("@")[2].lower()
        if self._at_vendor:
            return f"{self.wire}:{host}"
        # A gateway picks the vendor by path or by model. A path may hold a token, so it is not spelled out.
        path = self._url.path.rstrip("/").removesuffix("/v1")
        return f"{self.wire}:{host}{path and '/' + digest(path.encode())[:8]}/{self.name}"

    @cached_property
    def _key(self) -> str:
        key = (os.environ.get(self.key_variable, "") if self._api_key is None else self._api_key).strip()
        if not _header_value(key):
            raise AuthError(f"the key for {self!r} holds a character that no key has")
        if not key and self._at_vendor and not self._headers and self._sdk is None:
            raise AuthError(f"{self!r} has no key: set {self.key_variable} or pass api_key=")
        return key

    @cached_property
    def _endpoint(self) -> Endpoint:
        # Anthropic's base URLs leave out the /v1 that OpenAI's have. Either form is taken.
        path = (self._url.path.rstrip("/") + self.path).replace("/v1/v1/messages", "/v1/messages")
        url = self._url._replace(path=path, fragment="")
        headers = self.key_headers(self._key) | self._headers
        if url.username is not None:  # a password in the URL is sent as this header
            headers = {name: value for name, value in headers.items() if name.lower() != "authorization"}
        return Endpoint(url.geturl(), headers, self._timeout)

    async def complete(self, request: ModelRequest) -> Reply:
        wire, provider, on_delta = wire_named(self.wire), request.setup.provider, request.on_delta
        stream = on_delta and wire.stream(provider, on_delta)
        feed = stream.feed if stream else None
        try:
            if self._sdk is None:
                response = await request.http.post(self._endpoint, request.body, feed)
            else:
                response = await self._sdk.post(request.body, feed)
            if response.status != 200:
                raise self._refusal(response)
            if stream and response.body is None:
                return self._with_true_stop(stream.finish(), request.setup)
            reply = wire.reply(response.body or b"", provider)
        except ModelError as error:
            error.args = (self._redacted(str(error)),)
            raise
        if on_delta:  # the server would not stream
            for part in reply.parts:
                if isinstance(part, Text | Opaque) and part.text:
                    on_delta("text" if isinstance(part, Text) else "reasoning", part.text)
        return self._with_true_stop(reply, request.setup)

    def _refusal(self, response: Response) -> ModelError:
        if 300 <= response.status < 400:
            message = f"the provider answered {response.status}, a redirect; use its target as the base URL"
            return ModelError(message, status=response.status)
        error = wire_named(self.wire).error(response.status, response.body or b"")
        if (seconds := _retry_after(response.headers)) is not None:
            error.details["retry_after"] = seconds
        return error

    def _redacted(self, text: str) -> str:
        """Servers quote the key that they refuse, and errors are stored."""
        key = self._sdk.key if self._sdk else vars(self).get("_key", "")
        in_headers = [value.split()[-1] for value in self._headers.values() if value.strip()]
        for secret in (key, unquote(self._url.password or ""), *in_headers):
            if len(secret) >= 8:  # a shorter one is a placeholder, and may be a common word
                text = text.replace(secret, "[redacted]")
        return text

    def _with_true_stop(self, reply: Reply, setup: Setup) -> Reply:
        """Some servers report a normal end for a reply that the token limit cut off."""
        limit = setup.max_output_tokens or next(filter(None, map(setup.settings.get, _LIMITS)), None)
        if reply.stop != "end" or reply.usage.output_tokens != limit:
            return reply
        last = reply.parts[-1] if reply.parts else None
        broken_call = isinstance(last, Call) and not is_object(last.arguments)
        never_says = self.wire == "responses" and not self._at_vendor  # llama.cpp
        return Reply(reply.parts, "length", reply.usage) if broken_call or never_says else reply


def _checked(settings: Mapping[str, Any]) -> dict[str, Any]:
    if reserved := sorted(RESERVED_SETTINGS.intersection(settings)):
        raise DefinitionError(f"settings cannot hold {', '.join(reserved)}: the agent writes that itself")
    try:
        return dict(plain(dict(settings), "settings"))
    except InputError as error:
        raise DefinitionError(str(error)) from None


def _split(url: str, source: str) -> SplitResult:
    try:
        parts = urlsplit(str(url).strip())
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            parts.hostname.encode("idna")
            return parts
    except ValueError:
        pass
    raise DefinitionError(f"{source} must be a URL such as https://host/v1")


def _retry_after(headers: Mapping[str, str]) -> float | None:
    from email.utils import mktime_tz, parsedate_tz

    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        text = headers.get(name, "").strip()
        if re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", text):
            return float(text) * unit
    date = parsedate_tz(text)
    return max(0.0, mktime_tz(date) - time.time()) if date and 1970 <= date[0] <= 9999 else None
