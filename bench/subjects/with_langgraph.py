"""LangGraph as plain graphs, with no middleware, and a checkpoint synced after every step."""

import asyncio
import operator
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Annotated, Any, TypedDict

from langchain_core.messages import HumanMessage, SystemMessage, ToolMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command, Send
from openai import AsyncOpenAI

from bench.script import API_KEY, INSTRUCTIONS, lookup
from bench.subjects import Ask, Count, Dispatch, Setting, Stream
from bench.subjects.sdk import openai_client

SYSTEM = SystemMessage(INSTRUCTIONS)


class Counter(TypedDict):
    count: int
    steps: int


class Batch(TypedDict):
    questions: list[str]
    answers: Annotated[list[str], operator.add]


def durably(thread: str) -> dict[str, Any]:
    return {"config": {"configurable": {"thread_id": thread}, "recursion_limit": 1000}, "durability": "sync"}


def model_for(client: AsyncOpenAI, name: str) -> ChatOpenAI:
    return ChatOpenAI(
        model=name,
        base_url=str(client.base_url),
        api_key=API_KEY,
        root_async_client=client,
        async_client=client.chat.completions,
    )


def model_node(model: Any) -> Callable[..., Any]:
    async def call(state):  # unannotated, or LangGraph would take the hint for the node's own schema
        return {"messages": [await model.ainvoke([SYSTEM, *state["messages"]])]}

    return call


def inline(route: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """An async graph would run a plain routing function on a thread."""

    async def call(state):
        return route(state)

    return call


@asynccontextmanager
async def open_saver(setting: Setting) -> AsyncIterator[Any]:
    if not setting.postgres_url:
        async with AsyncSqliteSaver.from_conn_string(f"{setting.folder}/checkpoints.db") as saver:
            yield saver
        return
    from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
    from psycopg.rows import dict_row
    from psycopg_pool import AsyncConnectionPool

    options = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
    async with AsyncConnectionPool(setting.postgres_url, max_size=20, kwargs=options, open=False) as pool:
        saver = AsyncPostgresSaver(pool)
        await saver.setup()
        yield saver


@asynccontextmanager
async def open_graph(setting: Setting, build: Callable[[AsyncOpenAI], StateGraph]) -> AsyncIterator[Any]:
    async with openai_client(setting) as client, open_saver(setting) as saver:
        yield build(client).compile(checkpointer=saver)


@asynccontextmanager
async def open_ask(setting: Setting, build: Callable[[AsyncOpenAI], StateGraph]) -> AsyncIterator[Ask]:
    async def ask(conversation: str, text: str) -> str:
        state = await graph.ainvoke({"messages": [HumanMessage(text)]}, **durably(conversation))
        return state["messages"][-1].content

    async with open_graph(setting, build) as graph:
        yield ask


def chat(setting: Setting, state: type = MessagesState) -> AbstractAsyncContextManager[Ask]:
    def build(client: AsyncOpenAI) -> StateGraph:
        tools = [tool(lookup)]
        return (
            StateGraph(state)
            .add_node("model", model_node(model_for(client, "chat").bind_tools(tools)))
            .add_node("tools", ToolNode(tools))
            .add_edge(START, "model")
            .add_conditional_edges("model", inline(tools_condition))
            .add_edge("tools", "model")
        )

    return open_ask(setting, build)


def chat_postgres(setting: Setting) -> AbstractAsyncContextManager[Ask]:
    return chat(setting)


def handoff(setting: Setting) -> AbstractAsyncContextManager[Ask]:
    def transfer_to_answer() -> None:
        """Transfer the conversation."""

    def build(client: AsyncOpenAI) -> StateGraph:
        model = model_for(client, "triage").bind_tools([transfer_to_answer])

        async def triage(state):
            reply = await model.ainvoke([SYSTEM, *state["messages"]])
            [call] = reply.tool_calls
            messages = [reply, ToolMessage("Transferred.", tool_call_id=call["id"])]
            return Command(goto=call["name"].removeprefix("transfer_to_"), update={"messages": messages})

        graph = StateGraph(MessagesState).add_node(triage).add_edge(START, "triage")
        return graph.add_node("answer", model_node(model_for(client, "answer")))

    return open_ask(setting, build)


@asynccontextmanager
async def stream(setting: Setting) -> AsyncIterator[Stream]:
    def build(client: AsyncOpenAI) -> StateGraph:
        node = model_node(model_for(client, "recite"))
        return StateGraph(MessagesState).add_node("model", node).add_edge(START, "model")

    async def listen(conversation: str, text: str, on_text: Callable[[str], None]) -> None:
        update = {"messages": [HumanMessage(text)]}
        async for piece, _ in graph.astream(update, stream_mode="messages", **durably(conversation)):
            on_text(piece.content)

    async with open_graph(setting, build) as graph:
        yield listen


@asynccontextmanager
async def dispatch(setting: Setting) -> AsyncIterator[Dispatch]:
    def build(client: AsyncOpenAI) -> StateGraph:
        model = model_for(client, "answer")

        async def child(text):  # a node, which costs less than a subgraph for each child
            return {"answers": [(await model.ainvoke([SYSTEM, HumanMessage(text)])).content]}

        fan_out = inline(lambda state: [Send("child", text) for text in state["questions"]])
        return StateGraph(Batch).add_node(child).add_conditional_edges(START, fan_out)

    async def send(parent: str, questions: list[str]) -> list[str]:
        return (await graph.ainvoke({"questions": questions}, **durably(parent)))["answers"]

    async with open_graph(setting, build) as graph:
        yield send


@asynccontextmanager
async def counter(setting: Setting) -> AsyncIterator[Count]:
    def step(state):
        count = state["count"] + 1
        return Command(update={"count": count}, goto="step" if count < state["steps"] else END)

    async def count(instance: str, steps: int) -> int:
        state = await asyncio.to_thread(graph.invoke, {"count": 0, "steps": steps}, **durably(instance))
        return state["count"]

    # The blocking API on threads is faster here than the async one, alone and under load.
    with SqliteSaver.from_conn_string(f"{setting.folder}/checkpoints.db") as saver:
        graph = StateGraph(Counter).add_node(step).add_edge(START, "step").compile(checkpointer=saver)
        yield count
