"""`MCPServer`: the tools of a Model Context Protocol server, as an entry of an agent's `tools`."""

import asyncio
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack, cast
from urllib.parse import urlsplit

from repertory.actors.agent.tools import Tool, ToolOptions
from repertory.actors.agent.toolsets import ToolSet
from repertory.codecs.addresses import check_name
from repertory.codecs.errors import DefinitionError
from repertory.codecs.values import seconds

if TYPE_CHECKING:
    from repertory.actors.agent.mcp_client import Connection

# A server's own hints, such as "read only", are not trusted.
_DEFAULTS: ToolOptions = {"requires_approval": True, "timeout": 300.0}
_OF_ONE_TOOL = {"name", "description", "aliases", "redact"}


class ServerOptions(TypedDict, total=False):
    prefix: str
    """Put before each tool's name, as it is."""
    allow: Collection[str]
    """The server's names of the only tools to offer."""
    defaults: ToolOptions
    """Options for all its tools."""
    options: Mapping[str, ToolOptions]
    """Options for single tools, by the server's names."""
    connect_timeout: float | timedelta


@dataclass(frozen=True)
class Command:
    program: str
    arguments: Sequence[str] = field(repr=False)
    env: Mapping[str, str] = field(repr=False)
    cwd: str | None


@dataclass(frozen=True)
class Endpoint:
    url: str = field(repr=False)
    headers: Mapping[str, str] = field(repr=False)


class MCPServer(ToolSet):
    def __init__(self, where: Command | Endpoint, label: str, **given: Unpack[ServerOptions]) -> None:
        if find_spec("mcp") is None or find_spec("jsonschema") is None:
            raise DefinitionError("MCP needs an extra: pip install 'repertory[mcp]'")
        if unknown := given.keys() - ServerOptions.__annotations__.keys():
            raise DefinitionError(f"an MCP server has no option {min(unknown)!r}; see defaults= and options=")
        self.where, self.label = where, f"MCP server {label}"  # the label is stored, so it holds no secret
        self.prefix = given.get("prefix", "") and check_name(given["prefix"], "an MCP server's prefix")
        allow = given.get("allow")
        self.allow = None if allow is None else frozenset([allow] if isinstance(allow, str) else allow)
        self.connect_timeout = seconds(given.get("connect_timeout", 30.0), "connect_timeout") or 0.0
        self._defaults, self._options = _DEFAULTS | given.get("defaults", {}), dict(given.get("options", {}))
        self.named = {*(self.allow or ()), *self._options}
        if stray := self._defaults.keys() & _OF_ONE_TOOL:
            raise DefinitionError(f"{min(stray)!r} belongs to one tool, so give it in options=")
        for name in ("", *self._options):  # a mistake is reported here, not when the server first answers
            options = cast(ToolOptions, {"name": "an_mcp_tool", **self.options_of(name), "redact": ()})
            Tool(lambda: None, {}, **options)

    def __repr__(self) -> str:
        return f"<{self.label}>"

    @classmethod
    def stdio(
        cls,
        program: str | os.PathLike[str],
        *arguments: str | os.PathLike[str],
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        **options: Unpack[ServerOptions],
    ) -> Self:
        """A child process, started with no shell. It gets `env` and a few variables such as `PATH`."""
        if not all(isinstance(each, str | os.PathLike) for each in (program, *arguments)):
            raise DefinitionError('give a program and its arguments one by one: stdio("npx", "-y", "name")')
        words, folder = [os.fspath(each) for each in arguments], None if cwd is None else os.fspath(cwd)
        return cls(Command(os.fspath(program), words, dict(env or {}), folder), Path(program).name, **options)

    @classmethod
    def http(
        cls, url: str, *, headers: Mapping[str, str] | None = None, **options: Unpack[ServerOptions]
    ) -> Self:
        """A server that speaks streamable HTTP."""
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise DefinitionError("an MCP server's URL starts with http:// or https:// and a host")
        return cls(Endpoint(url, dict(headers or {})), parts.netloc.rpartition("@")[2], **options)

    def options_of(self, name: str) -> ToolOptions:
        return self._defaults | self._options.get(name, {})

    def open(self) -> "_Opened":
        return _Opened(self)


class _Opened:
    """Keeps the SDK, which takes most of a second to import, off the loop and out of other programs."""

    def __init__(self, server: MCPServer) -> None:
        self._server = server
        self._connection: Connection | None = None

    @property
    def tools(self) -> Sequence[Tool] | None:
        return self._connection.tools if self._connection else None

    async def load(self) -> None:
        client: Any = await asyncio.to_thread(import_module, f"{__name__}_client")
        self._connection = connection = self._connection or client.Connection(self._server)
        await connection.load()

    async def close(self) -> None:
        if self._connection is not None:
            await self._connection.close()
