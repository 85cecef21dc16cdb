"""An agent that uses an MCP server. Run with `serve`, this file is that server. Needs repertory[mcp]."""

import sys
import tempfile

from repertory import ActorSystem, Agent, MCPServer
from repertory.testing import ScriptedModel, call


def serve() -> None:
    from mcp.server.mcpserver import MCPServer as Server

    server = Server("shop")

    @server.tool()
    def stock(item: str) -> int:
        """How many are left."""
        return 3

    @server.tool()
    def order(item: str, count: int) -> str:
        """Place an order."""
        return f"Ordered {count} of {item}."

    server.run()


def main() -> None:
    harmless = {"requires_approval": False, "idempotent": True}
    shop = MCPServer.stdio(sys.executable, __file__, "serve", prefix="shop_", options={"stock": harmless})
    model = ScriptedModel([call("shop_stock", item="tea"), call("shop_order", item="tea", count=2), "Done."])
    buyer = Agent("buyer", model, tools=[shop])

    with tempfile.TemporaryDirectory() as folder, ActorSystem(folder, [buyer]) as system:
        alice = system.ref("buyer/alice")
        [pending] = alice.ask("Order two teas if there are any").get().pending
        print("Approving", pending.tool, pending.arguments)
        print(alice.approve(pending.call_id).get().output)


if __name__ == "__main__":
    serve() if sys.argv[1:] == ["serve"] else main()
