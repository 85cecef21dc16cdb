"""LangGraph with DeltaChannel, which stores each step's new messages in place of the whole list."""

from contextlib import AbstractAsyncContextManager
from typing import Annotated, TypedDict

from langgraph.channels.delta import DeltaChannel
from langgraph.graph.message import _messages_delta_reducer

from bench.subjects import Ask, Setting, with_langgraph


class DeltaState(TypedDict):
    messages: Annotated[list, DeltaChannel(_messages_delta_reducer)]


def chat(setting: Setting) -> AbstractAsyncContextManager[Ask]:
    return with_langgraph.chat(setting, DeltaState)
