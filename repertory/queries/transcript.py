"""The conversation of an agent or a handoff runner, in pages."""

from repertory.actors.agent.state import AgentState
from repertory.actors.handoff.state import RunnerState
from repertory.codecs.context import CONVERSATION
from repertory.queries.addresses import state_of
from repertory.queries.views import TranscriptMessage
from repertory.runtime.reader import Reader


def transcript(reader: Reader, address: str, start: int, limit: int | None) -> list[TranscriptMessage]:
    state = state_of(reader, address)
    if isinstance(state, AgentState):
        extent, reply = state.extent(CONVERSATION), state.turn.reply
    elif isinstance(state, RunnerState):
        extent, reply = state.conversation, None
    else:
        return []
    start = max(start, extent.start)
    stop = extent.stop if limit is None else min(extent.stop, start + limit)
    found: list[TranscriptMessage] = []
    items = reader.items(address, CONVERSATION, start, stop) if start < stop else []
    for position, item in enumerate(items, start):
        if limit is not None and len(found) >= limit:
            return found
        found += [TranscriptMessage(position, message) for message in item.messages]
    if reply is not None and start <= extent.stop and (limit is None or len(found) < limit):
        found.append(TranscriptMessage(extent.stop, reply))
    return found
