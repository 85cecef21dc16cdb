"""A cluster on a private Ray. The caller, the hosts and Ray all share this machine."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from bench.script import lookup
from bench.subjects import Ask, Setting
from bench.subjects.with_repertory import agent_for
from repertory.cluster import Cluster


@asynccontextmanager
async def chat_postgres(setting: Setting, hosts: int = 2) -> AsyncIterator[Ask]:
    async def ask(conversation: str, text: str) -> str:
        return (await cluster.ref(f"chat/{conversation}").ask(text)).output

    agent = agent_for(setting, "chat", tools=[lookup])
    async with Cluster(setting.postgres_url, [agent], hosts=hosts) as cluster:
        yield ask
