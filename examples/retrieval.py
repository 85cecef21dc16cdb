"""Retrieval: a hook offers matching passages to each model call, and none of them joins the history."""

import re
import sqlite3
import tempfile

from repertory import ActorSystem, Agent, ToolContext
from repertory.context import LlmInput
from repertory.testing import FunctionModel

index = sqlite3.connect(":memory:", check_same_thread=False)
index.execute("CREATE VIRTUAL TABLE pages USING fts5(title, body, tokenize='porter')")
index.executemany(
    "INSERT INTO pages VALUES (?, ?)",
    [("Refunds", "Refunds reach your card within five days."), ("Shipping", "Parcels ship on weekdays.")],
)


def retrieve(ctx: ToolContext, llm: LlmInput) -> None:
    query = " OR ".join(f'"{word}"' for word in re.findall(r"\w+", llm.input)) or '""'
    found = ctx.deps.execute("SELECT title, body FROM pages(?) ORDER BY rank LIMIT 3", [query])
    for rank, (title, body) in enumerate(found):
        llm.add(body, {"title": title}, priority=-rank)  # the best is the last to be left out


# A stand-in that quotes what comes just before the question. Use "openai:gpt-5-mini" or the like.
model = FunctionModel(lambda request: request.messages[-2].text.splitlines()[-1])
support = Agent("support", model, instructions="Answer from the passages.", before_llm_input=[retrieve])

with tempfile.TemporaryDirectory() as folder, ActorSystem(folder, [support], deps=index) as system:
    alice = system.ref("support/alice")
    alice.add_knowledge("Alice is on the Gold plan.")  # stored, and offered to every call
    for question in ("How long does a refund take?", "When do you ship?"):
        print(question, "->", alice.ask(question).get().output)
    print(
        "The last call was offered:", [item.metadata for item in alice.model_calls().get()[-1].manifest.added]
    )
