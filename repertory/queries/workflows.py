"""A workflow instance's graph and the states that it has been through, read with no definition."""

from collections.abc import Iterable, Iterator

import msgspec

from repertory.actors.workflow.state import WorkflowState
from repertory.codecs.workflow import Acted, Asked, Change, Entered, Graph, Joined, Migrated, Opened, Visit
from repertory.queries.addresses import state_of
from repertory.queries.views import JournalEntry
from repertory.runtime.reader import Reader


def graph(reader: Reader, address: str) -> Graph | None:
    state = state_of(reader, address)
    if not isinstance(state, WorkflowState) or not state.graph:
        return None
    return msgspec.json.decode(reader.blob(state.graph), type=Graph)


def visits(entries: Iterable[JournalEntry]) -> Iterator[Visit]:
    visit = None
    for entry in entries:
        fact = entry.fact
        if isinstance(fact, Entered | Opened):
            if visit is not None:
                yield visit
            visit = None
        if isinstance(fact, Entered):
            visit = Visit(entry.position, entry.at, fact.state, fact.source, fact.trigger, [])
        elif visit is not None and isinstance(fact, Migrated):
            visit.changes.append(Change(fact.fields))
        elif visit is not None and isinstance(fact, Acted | Asked | Joined) and fact.change != Change():
            visit.changes.append(fact.change)
    if visit is not None:
        yield visit
