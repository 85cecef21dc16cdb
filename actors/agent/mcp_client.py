"""One system's connection to an MCP server, through the official SDK."""

import asyncio
import contextlib
import math
import re
import sys
from collections.abc import AsyncIterator, Iterator, Sequence
from contextvars import Context
from typing import Any

import anyio
import httpx2
import jsonschema
import referencing
from mcp import Client, StdioServerParameters, types
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError

from repertory.actors.agent.mcp import Command, MCPServer
from repertory.actors.agent.tools import Tool, arguments_in
from repertory.actors.calls import ToolContext
from repertory.codecs.addresses import short_hash
from repertory.codecs.errors import DefinitionError, InputError, OutcomeUnknownError, ToolError, describe
from repertory.codecs.values import plain

_MOST_PAGES = 100
_HTTP_ERROR = "Server returned an error response"  # the SDK's words for a bare status, such as a proxy's 502


class Connection:
    def __init__(self, server: MCPServer) -> None:
        self.server = server
        self.tools: Sequence[_RemoteTool] | None = None
        self._session: _Session | None = None
        self._sessions: set[_Session] = set()  # with the retired ones that still have calls

    async def load(self) -> None:
        async with self._listed():
            pass

    async def call(self, tool: "_RemoteTool", arguments: dict[str, Any]) -> Any:
        """The listing shows that the server is there, and that the tool is the one that was approved."""
        label = self.server.label
        async with self._listed() as session:
            today = [each.schema_digest for each in self.tools or () if each.listed.name == tool.listed.name]
            if today != [tool.schema_digest]:
                raise ToolError(f"The call was not sent: {label} has changed or removed {tool.name}.")
            session.calls += 1
            try:
                result = await (await session.client()).call_tool(tool.listed.name, arguments)
            except Exception as error:
                if _is_answer(error):
                    raise ToolError(str(error)) from None
                raise OutcomeUnknownError(f"{label} gave no answer ({_cause(error)})") from None
            finally:
                session.calls -= 1
        return _value(result)

    async def close(self) -> None:
        for session in self._sessions:
            session.stop()
        if self._sessions:
            await asyncio.wait([session.task for session in self._sessions])

    @contextlib.asynccontextmanager
    async def _listed(self) -> AsyncIterator["_Session"]:
        """A session that has just listed the tools. One that has gone stale is replaced, once."""
        while True:
            session = self._session = self._session or self._connect()
            proven = session.proven
            with session.used():
                try:
                    listing = await session.list_tools()
                except Exception as error:
                    session.retired = True
                    self._session = None if self._session is session else self._session
                    if proven:
                        continue
                    raise ToolError(f"{self.server.label} cannot be reached ({_cause(error)})") from None
                self._adopt(listing)
                yield session
                return

    def _connect(self) -> "_Session":
        session = _Session(self.server)
        self._sessions.add(session)
        session.task.add_done_callback(lambda _: self._sessions.discard(session))
        return session

    def _adopt(self, listing: list[types.Tool]) -> None:
        server, known = self.server, {each.listed.name: each for each in self.tools or ()}
        listed = {each.name: each for each in listing}
        if self.tools is None and (missing := server.named - listed.keys()):
            raise DefinitionError(f"{server.label} has no tool {min(missing)!r}")
        # Sorted, so that the order of a listing does not disturb prompt caches.
        self.tools = [
            known[name] if name in known and known[name].listed == each else _RemoteTool(self, each)
            for name, each in sorted(listed.items())
            if server.allow is None or name in server.allow
        ]


class _Session:
    """The SDK's client must be entered and left in one task, which no single call may cancel."""

    def __init__(self, server: MCPServer) -> None:
        self._server = server
        self.proven = self.retired = False
        self.calls = self._users = 0
        self._outcome: Client | Exception = TimeoutError(
            f"no handshake in {server.connect_timeout:g} seconds"
        )
        self._settled = asyncio.Event()
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + server.connect_timeout)
        self.task = asyncio.create_task(self._run(), context=Context())

    async def client(self) -> Client:
        await self._settled.wait()
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome

    async def list_tools(self) -> list[types.Tool]:
        client, tools, cursor = await self.client(), [], None
        # A server that works on one request at a time is not hung while it works on a call.
        with anyio.fail_after(None if self.calls else self._server.connect_timeout):
            for _ in range(_MOST_PAGES):
                page = await client.list_tools(cursor=cursor)
                tools += page.tools
                if not (cursor := page.next_cursor):
                    self.proven = True
                    return tools
        raise InputError(f"its list of tools has more than {_MOST_PAGES} pages")

    @contextlib.contextmanager
    def used(self) -> Iterator[None]:
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if self.retired and not self._users:
                self.stop()

    def stop(self) -> None:
        self._scope.cancel()

    async def _run(self) -> None:
        try:
            with self._scope:
                async with contextlib.AsyncExitStack() as stack:
                    client = Client(await self._transport(stack), cache=None, validate_tool_results=False)
                    self._outcome = await stack.enter_async_context(client)
                    self._scope.deadline = math.inf
                    self._settled.set()
                    await anyio.sleep_forever()
        except Exception as error:
            self._outcome = error
        finally:
            self._settled.set()

    async def _transport(self, stack: contextlib.AsyncExitStack) -> Any:
        where = self._server.where
        if isinstance(where, Command):
            process = StdioServerParameters(
                command=where.program, args=list(where.arguments), env=dict(where.env), cwd=where.cwd
            )
            return stdio_client(process, sys.__stderr__ or sys.stderr)  # a notebook's stderr is not a file
        timeout = httpx2.Timeout(self._server.connect_timeout, read=None, pool=None)  # tools have their own
        http = await stack.enter_async_context(httpx2.AsyncClient(headers=where.headers, timeout=timeout))
        return streamable_http_client(where.url, http_client=http, keep_open_on_network_error=True)


class _RemoteTool(Tool):
    def __init__(self, connection: Connection, listed: types.Tool) -> None:
        self.listed, self._connection, server = listed, connection, connection.server
        schema = {"type": "object", "properties": {}, **plain(listed.input_schema, f"{listed.name}'s schema")}
        options = server.options_of(listed.name)
        options.setdefault("name", _valid_name(server.prefix + listed.name))
        options.setdefault("description", listed.description or "")
        super().__init__(self._call, schema, **options)
        dialect = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
        self._validator = dialect(schema, registry=referencing.Registry())  # which fetches no remote $ref

    def parse(self, text: str) -> dict[str, Any]:
        arguments = arguments_in(text)
        try:
            fault = jsonschema.exceptions.best_match(self._validator.iter_errors(arguments))
        except Exception:  # a schema that cannot be applied here: the server will judge
            return arguments
        if fault is not None:
            hidden = self.redact and (not fault.absolute_path or fault.absolute_path[0] in self.redact)
            why = f"fails {fault.validator}: {fault.validator_value!r}" if hidden else fault.message
            raise InputError(f"{fault.json_path}: {why:.500}")
        return arguments

    async def _call(self, ctx: ToolContext, arguments: dict[str, Any]) -> Any:
        return await self._connection.call(self, arguments)


def _valid_name(name: str) -> str:
    """MCP allows dots and 128 characters; providers do not."""
    valid = re.sub(r"^-|[^A-Za-z0-9_-]", "_", name)
    return valid if 0 < len(valid) <= 64 else f"{valid[:55]}_{short_hash(name, 4)}"


def _is_answer(error: Exception) -> bool:
    """Whether the server itself said that the call failed."""
    if not isinstance(error, MCPError) or isinstance(error, ConnectionClosedError):
        return False
    return error.code not in (types.CONNECTION_CLOSED, types.PARSE_ERROR) and error.message != _HTTP_ERROR


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    # An HTTP error's text can quote the URL or a header.
    return type(error).__name__ if isinstance(error, httpx2.HTTPError) else describe(error)


def _value(result: types.CallToolResult) -> Any:
    text = "\n".join(map(_text, result.content))
    if result.is_error:
        raise ToolError(text or "The tool failed.")
    return text if result.content or result.structured_content is None else result.structured_content


def _text(block: types.ContentBlock) -> str:
    content = block.resource if isinstance(block, types.EmbeddedResource) else block
    if isinstance(content, types.TextContent | types.TextResourceContents):
        return content.text
    if isinstance(content, types.ResourceLink):
        return f"[{content.name}: {content.uri}]"
    return f"[{content.mime_type or 'binary'} content is not shown]"
