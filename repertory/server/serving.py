"""Running the app under uvicorn, from the first connection to a clean stop."""

import asyncio
import os
import secrets
import signal
import socket
import sys
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from types import FrameType
from typing import Any

import uvicorn

from repertory.api import HOST, PORT, TOKEN_VARIABLE
from repertory.codecs.errors import InputError
from repertory.host import Host
from repertory.persistence import Persistence
from repertory.runtime.stores import Store
from repertory.server.app import create_app
from repertory.server.stored import StoredHost
from repertory.system import ActorSystem

_LAST_WRITES_SECONDS = 3


def serve(
    system: ActorSystem, *, host: str = HOST, port: int = PORT, token: str | None = None, **options: Any
) -> None:
    """Open a system or a cluster, serve it until SIGINT or SIGTERM, and close it with its grace.

    Without `token` or an `auth` hook, the token is `$REPERTORY_TOKEN`, or else a new one that is printed.
    `options` are those of `create_app`.
    """

    async def main() -> None:
        async with AsyncExitStack() as stack:
            if system._thread is not None and system._thread.is_alive():  # `start()` has opened it
                stack.push_async_callback(asyncio.to_thread, system.close)
            else:
                await stack.enter_async_context(system)
            await server.run_on(listener, stack.aclose)

    server = _Server(system, token, options)
    with _listen(host, port) as listener:
        asyncio.run(main())


def serve_inspector(
    store: str | os.PathLike[str] | Store, *, host: str = HOST, port: int = PORT, token: str | None = None
) -> None:
    """Serve a store read-only, with no definitions, also beside its owner."""
    with Persistence(store) as persistence, _listen(host, port) as listener:
        asyncio.run(_Server(StoredHost(persistence), token, {"read_only": True}).run_on(listener))


class _Server(uvicorn.Server):
    def __init__(self, system: Host, token: str | None, options: dict[str, Any]) -> None:
        self._link = "/"
        if token is None and options.get("auth") is None:
            token = os.environ.get(TOKEN_VARIABLE)
            if not token:
                token = secrets.token_urlsafe(24)
                self._link = f"/#token={token}"
        config = uvicorn.Config(
            create_app(system, token=token, **options),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_graceful_shutdown=_LAST_WRITES_SECONDS,
        )
        super().__init__(config)

    async def run_on(
        self, listener: socket.socket, close: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        self._close = close
        await self.serve([listener])

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        host, port = (sockets or [])[0].getsockname()[:2]
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        print(f"Repertory is serving at {url}\nInspector: {url}{self._link}", file=sys.stderr, flush=True)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """The system closes first, which ends every response that waits for it."""
        try:
            if self._close is not None:
                await self._close()
        finally:
            await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, this does not raise the signal again. A further Ctrl-C stops at once."""
        self.should_exit = True
        signal.signal(signal.SIGINT, signal.SIG_DFL)


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen at {host}:{port}: {error}") from None
    # Connections inherit it. asyncio would not set it on those of a socket made this way.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
