"""Who may do what: the token, the host's hook, and keeping other sites out."""

import hmac
import inspect
import ipaddress
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request

from repertory.api import check_token
from repertory.codecs.addresses import CHILD
from repertory.codecs.errors import ForbiddenError, InputError, UnauthorizedError
from repertory.host import Host


@dataclass(frozen=True)
class Access:
    """What a request wants to do."""

    operation: str
    address: str
    """For a child, its root. A listing asks once with "", and then for each address that it found."""
    writes: bool


@dataclass(frozen=True)
class Grant:
    """A hook's yes. What it sets replaces what the caller sent."""

    context: Any = None
    by: str | None = None
    """Who is recorded as having approved, rejected or resolved a call."""


Verdict = Grant | bool | None
Auth = Callable[[Request, Access], Verdict | Awaitable[Verdict]]

_UNCHANGED = Grant()


class Gate:
    def __init__(
        self,
        host: Host,
        token: str | None,
        auth: Auth | None,
        hosts: Collection[str],
        origins: Collection[str],
        read_only: bool,
    ) -> None:
        if token is None and auth is None:
            raise InputError("an app needs a token or an auth hook; it is never open to everyone")
        if isinstance(hosts, str) or isinstance(origins, str):
            raise InputError("hosts and origins are lists of strings")
        self._host, self._auth, self.read_only = host, auth, read_only
        self._token = None if token is None else check_token(token).encode()
        self._hosts, self._origins = {name.lower() for name in hosts}, set(origins)

    def admit(self, request: Request) -> None:
        """The checks that come before anything else is read."""
        headers = request.headers
        # A page that rebinds its name to this server has no token, but a hook may trust where it calls from.
        if self._hosts or self._token is None:
            self._check_host(headers.get("host", ""))
        origin, site = headers.get("origin"), headers.get("sec-fetch-site")
        if site is None:
            same = origin is None or origin.partition("://")[2] == headers.get("host")
        else:
            same = site in ("same-origin", "none")
        if not same and origin not in self._origins:
            raise ForbiddenError("this request comes from a page of another site, which is not in `origins`")
        if self._token is not None:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if not hmac.compare_digest(given.encode("latin-1"), self._token) or scheme.lower() != "bearer":
                raise UnauthorizedError("send the server's token as `Authorization: Bearer TOKEN`")

    async def grant(self, request: Request, operation: str, address: str, writes: bool) -> Grant:
        if writes and self.read_only:
            raise ForbiddenError("this server is read-only")
        if grant := await self.ask(request, operation, address, writes):
            return grant
        raise ForbiddenError(f"you may not use {operation}" + (f" at {address}" if address else ""))

    async def ask(self, request: Request, operation: str, address: str, writes: bool = False) -> Grant | None:
        if self._auth is None:
            return _UNCHANGED
        if address.startswith(CHILD):
            born = await self._host._query("journal", address, None, 1)
            if not (address := born[0].fact.root if born else ""):
                return None
        try:
            verdict = self._auth(request, Access(operation, address, writes))
            verdict = await verdict if inspect.isawaitable(verdict) else verdict
        except HTTPException as refusal:  # what a host's own helpers raise
            if refusal.status_code == 401:
                raise UnauthorizedError(str(refusal.detail)) from None
            return None
        if not isinstance(verdict, Grant | bool | None):
            raise TypeError(
                f"an auth hook returns a Grant, True, False or None, not {type(verdict).__name__}"
            )
        return _UNCHANGED if verdict is True else verdict or None

    def _check_host(self, header: str) -> None:
        """Nobody can register an IP address, a name without a dot, or one under `.localhost`."""
        name = header[1:].partition("]")[0] if header.startswith("[") else header.partition(":")[0].lower()
        if "." in name and name not in self._hosts and not name.endswith(".localhost"):
            try:
                ipaddress.ip_address(name)
            except ValueError:
                raise ForbiddenError(
                    f"this app does not answer to {name!r:.80}; list it in `hosts`"
                ) from None
