"""What a fork takes from a conversation: its content, and nothing that could run."""

from msgspec.structs import replace

from repertory.actors.agent.behaviour import AgentBehaviour
from repertory.actors.agent.state import AgentState
from repertory.codecs import layout
from repertory.codecs.commands import Create
from repertory.codecs.context import CONVERSATION, KNOWLEDGE, Item, Span
from repertory.codecs.errors import BusyError, NotFoundError, RefusedError
from repertory.runtime.reader import Reader


def content(reader: Reader, address: str, after: str | None) -> Create:
    header = reader.header(address)
    if header is None:
        raise NotFoundError(f"the store has nothing at {address}")
    if header.kind != AgentBehaviour.kind:
        raise RefusedError(f"only an agent's conversation can be forked, and {address} is a {header.kind}")
    state: AgentState = (
        reader.fold(address, AgentBehaviour)[0] if after is None else _as_of(reader, address, after)
    )
    if header.status == "purging":
        raise RefusedError(f"{address} is being purged")
    if state.current is not None:
        raise BusyError(f"{address} is in the middle of execution {state.current.id}; fork after another")

    def shelf(name: str) -> tuple[Item, ...]:
        extent = state.extent(name)
        items = enumerate(reader.items(address, name, extent.start, extent.stop), extent.start)
        return tuple(
            item if item.origin else replace(item, origin=address, sources=(Span(name, at, at + 1),))
            for at, item in items
        )

    return Create(shelf(CONVERSATION), shelf(KNOWLEDGE))


def _as_of(reader: Reader, address: str, execution_id: str) -> AgentState:
    key, state = layout.own_key(address, execution_id), AgentState()
    end = reader.record(key, f"the end of {execution_id}") if execution_id.startswith("exec_") else None
    if end is None:
        raise NotFoundError(f"no execution {execution_id!r} has ended at {address}")
    for fact in reader.facts(address, 0, end.position + 1):
        AgentBehaviour.appliers[type(fact)](state, fact)
    return state
