"""A multi-tenant support service on FastAPI. It needs `pip install fastapi uvicorn`.

    python examples/support_service.py         # a walk through it, with a scripted model
    SUPPORT_MODEL=openai:gpt-5-mini uvicorn --factory examples.support_service:create_app --reload

The X-Tenant and X-User headers stand in for your own authentication.
"""

import os
import tempfile
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import Annotated, Literal

from fastapi import Depends, FastAPI, Header, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel

from repertory import ActorSystem, Agent, Ref, RepertoryError, Result, ToolContext, tool
from repertory.testing import FunctionModel, call

STATUS_OF = {"input": 422, "limit": 413, "not_found": 404, "overloaded": 429, "closed": 503}
STATUS_OF |= dict.fromkeys(["busy", "refused", "key_conflict", "cancelled"], 409)
Name = Annotated[str, Header(pattern=r"^[\w.@-]+$")]  # no slash, so no tenant can spell another's address


class Backend:
    """Stands in for a payment provider and a pager."""

    def pay(self, tenant: str, order: str, key: str) -> None:
        print(f"paid: order {order!r} of {tenant}")

    def page(self, tenant: str, text: str, key: str) -> None:
        """It may be called twice with one key."""
        print(f"paged the manager of {tenant}: {text}")


@tool(requires_approval=True, max_concurrency=4)
def refund(ctx: ToolContext, order: str) -> str:
    """Refund an order."""
    ctx.deps.pay(ctx.context["tenant"], order, ctx.idempotency_key)
    ctx.tell(ctx.address, f"Ask whether the money for {order} has arrived.", after=timedelta(days=3))
    return f"Order {order} is refunded."


def stand_in(request):
    last = request.messages[-1]
    if last.role == "user" and last.text.startswith("Refund "):
        return call("refund", order=last.text.split()[-1])
    return last.text if last.role == "tool" else "How can I help?"


class Message(BaseModel):
    text: str
    key: str  # chosen by the client, so that it can send again after any error
    if_busy: Literal["queue", "reject", "interrupt"] = "queue"
    after: float | None = None


def view(result: Result) -> dict:
    return {
        "execution_id": result.execution_id,
        "status": result.status,
        "output": result.output if result.status == "completed" else None,
        "reason": result.reason,
        "pending": [{"call_id": p.call_id, "tool": p.tool, "arguments": p.arguments} for p in result.pending],
    }


def create_app(folder="./support-data", backend=None, model=None) -> FastAPI:
    backend = backend or Backend()
    model = model or os.environ.get("SUPPORT_MODEL") or FunctionModel(stand_in, max_concurrency=32)
    support = Agent(
        "support", model, instructions=lambda ctx: f"You work for {ctx.context['tenant']}.", tools=[refund]
    )

    def on_result(result: Result) -> None:
        if result.status in ("suspended", "resolution_required", "failed"):
            backend.page(result.context["tenant"], f"{result.address} is {result.status}", result.key)

    # A new process waits for longer than the old one may take to drain.
    system = ActorSystem(folder, [support], backend, on_result=on_result, grace=20, wait_for_owner=60)

    @asynccontextmanager
    async def lifespan(app: FastAPI):
        async with system:
            yield

    async def find_chat(chat_id: str, x_tenant: Name) -> Ref:
        return system.ref(f"support/{x_tenant}/{chat_id}")

    app, Chat = FastAPI(lifespan=lifespan), Annotated[Ref, Depends(find_chat)]

    @app.exception_handler(RepertoryError)
    async def explain(request: Request, error: RepertoryError):
        body = {"code": error.code, "message": str(error), "execution_id": error.execution_id}
        return JSONResponse(body, STATUS_OF.get(error.code, 502))

    @app.post("/chats/{chat_id}/messages", status_code=202)
    async def send(chat: Chat, message: Message, x_tenant: Name):
        options = {"context": {"tenant": x_tenant}, "if_busy": message.if_busy, "after": message.after}
        return {"execution_id": await chat.tell(message.text, message.key, **options)}

    @app.get("/chats/{chat_id}")
    async def status(chat: Chat):
        now = await chat.status()
        return {
            "current": now.current and view(now.current),
            "queued": now.queued,
            "scheduled": now.scheduled,
        }

    @app.get("/chats/{chat_id}/executions/{execution_id}")
    async def result(chat: Chat, execution_id: str):
        return view(await chat.result(execution_id))

    @app.post("/chats/{chat_id}/executions/{execution_id}/retry")
    async def retry(chat: Chat, execution_id: str):
        return view(await chat.retry(execution_id))

    @app.post("/chats/{chat_id}/calls/{call_id}/approve")
    async def approve(chat: Chat, call_id: str, x_user: Name):
        return view(await chat.approve(call_id, by=x_user))

    return app


if __name__ == "__main__":
    from fastapi.testclient import TestClient

    headers = {"X-Tenant": "acme", "X-User": "manager"}
    with tempfile.TemporaryDirectory() as data, TestClient(create_app(data), headers=headers) as client:
        sent = client.post("/chats/1/messages", json={"text": "Refund A17", "key": "m1"}).json()
        waiting = client.get(f"/chats/1/executions/{sent['execution_id']}").json()
        print(client.post(f"/chats/1/calls/{waiting['pending'][0]['call_id']}/approve").json()["output"])
        print("follow-ups:", len(client.get("/chats/1").json()["scheduled"]))
