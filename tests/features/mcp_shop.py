"""An MCP server for the tests: `mcp_shop.py FOLDER [PORT]`. It logs its starts and calls in FOLDER."""

import asyncio
import json
import os
import socket
import sys
from pathlib import Path

from mcp import types
from mcp.server import Server
from mcp.server.stdio import stdio_server
from mcp.shared.exceptions import MCPError

FOLDER = Path(sys.argv[1])
ORDER = {
    "type": "object",
    "properties": {"lines": {"type": "array", "minItems": 1, "items": {"$ref": "#/$defs/line"}}},
    "required": ["lines"],
    "$defs": {"line": {"oneOf": [{"type": "integer", "minimum": 1}, {"type": "string", "pattern": "^sku-"}]}},
}


def note(name, line):
    with (FOLDER / name).open("a") as log:
        print(line, file=log)


async def list_tools(ctx, params):
    order = {**ORDER, "required": []} if (FOLDER / "changed").exists() else ORDER
    if params is None or not params.cursor:
        first = types.Tool(name="order.place", description="Place an order.", input_schema=order)
        return types.ListToolsResult(tools=[first], next_cursor="rest")
    names = ["wait", "fail", "refuse", "mixed", "data", "proxied"]
    return types.ListToolsResult(tools=[types.Tool(name=n, input_schema={"type": "object"}) for n in names])


async def call_tool(ctx, params):
    note("calls", f"{params.name} {json.dumps(params.arguments)}")
    while params.name == "wait" and not (FOLDER / "go").exists():
        await asyncio.sleep(0.01)
    if params.name == "refuse":
        raise MCPError(types.INVALID_PARAMS, "no such shelf")
    if params.name == "data":
        return types.CallToolResult(content=[], structured_content={"stock": 3})
    text = "out of stock" if params.name == "fail" else f"done {os.environ.get('SHOP', '')}".strip()
    image = [types.ImageContent(data="aGk=", mime_type="image/png")] if params.name == "mixed" else []
    return types.CallToolResult(
        content=[types.TextContent(text=text), *image], is_error=params.name == "fail"
    )


server = Server("shop", on_list_tools=list_tools, on_call_tool=call_tool)


async def over_stdio():
    note("pids", os.getpid())
    async with stdio_server() as (read, write):
        await server.run(read, write, server.create_initialization_options())


def over_http(port):
    import uvicorn
    from starlette.responses import Response

    app = server.streamable_http_app()

    async def proxy(scope, receive, send):
        headers = dict(scope.get("headers", ()))
        if scope["type"] == "http" and headers.get(b"authorization") != b"Bearer s3cret":
            return await Response(status_code=401)(scope, receive, send)
        if headers.get(b"mcp-method") == b"server/discover" and (FOLDER / "legacy").exists():
            return await Response(status_code=400)(scope, receive, send)
        if b"mcp-session-id" in headers:
            note("sessions", headers[b"mcp-session-id"].decode())
        if headers.get(b"mcp-name") == b"proxied":
            return await Response(status_code=502)(scope, receive, send)
        await app(scope, receive, send)

    listener = socket.create_server(("127.0.0.1", port))
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(proxy, log_level="error")).run([listener])


if __name__ == "__main__":
    over_http(int(sys.argv[2])) if sys.argv[2:] else asyncio.run(over_stdio())
