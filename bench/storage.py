"""Bytes that a turn takes on disk: `python -m bench.storage [URL of an empty PostgreSQL database]`."""

import asyncio
import random
import string
import sys
import tempfile

from bench.script import INSTRUCTIONS, lookup
from bench.workloads import megabytes_on_disk
from repertory import ActorSystem, Agent
from repertory.testing import FunctionModel, call

CONVERSATIONS, TURNS = 500, 20
_random = random.Random(0)


def text(length: int) -> str:
    """Random, so that PostgreSQL's compression does not flatter it."""
    return "".join(_random.choices(string.ascii_letters, k=length))


async def fill(store: str) -> None:
    async def converse(number: int) -> None:
        for _ in range(TURNS):
            await system.ref(f"chat/{number:036}").ask(text(200))
            model.requests.clear()

    model = FunctionModel(
        lambda sent: text(800) if sent.messages[-1].role == "tool" else call("lookup", key="k")
    )
    async with ActorSystem(
        store, [Agent("chat", model, instructions=INSTRUCTIONS, tools=[lookup])]
    ) as system:
        await asyncio.gather(*map(converse, range(CONVERSATIONS)))


def bytes_in_tables(url: str) -> int:
    import psycopg

    query = "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables"
    with psycopg.connect(url) as connection:
        return int(connection.execute(query).fetchall()[0][0])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        store = sys.argv[1] if sys.argv[1:] else folder
        asyncio.run(fill(store))
        size = bytes_in_tables(store) if sys.argv[1:] else 1e6 * megabytes_on_disk(folder)
    print(f"{size / (CONVERSATIONS * TURNS):,.0f} bytes a turn")
