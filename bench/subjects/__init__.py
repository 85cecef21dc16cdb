"""What is measured. A subject is a module, `with_<name>.py`, with any of these async context managers.

Each takes a `Setting` and yields one coroutine function. A workload runs on every subject that defines the
one it needs, so there is nothing to register.

    chat, chat_postgres -> Ask       model "chat", with the tool `script.lookup`
    handoff             -> Ask       model "triage" transfers to an agent with model "answer"
    stream              -> Stream    model "recite"
    counter             -> Count     no model
    dispatch            -> Dispatch  a child with model "answer" for each question
"""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

Ask = Callable[[str, str], Awaitable[str]]  # conversation, text -> answer
Stream = Callable[[str, str, Callable[[str], None]], Awaitable[None]]  # conversation, text, on_text
Count = Callable[[str, int], Awaitable[int]]  # instance, steps -> the last count
Dispatch = Callable[[str, list[str]], Awaitable[list[str]]]  # parent, questions -> answers in order


class Setting(NamedTuple):
    workload: str
    model_url: str
    folder: str  # empty, for the store
    postgres_url: str  # an empty database, for `chat_postgres` only
    quick: bool
    launched: float  # when the harness started this process, on the monotonic clock
