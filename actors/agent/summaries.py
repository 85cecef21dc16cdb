"""What one request for a summary holds."""

from repertory.actors.agent.policy import ContextRequest
from repertory.codecs.context import CONVERSATION, SUMMARY, Span


def sources(request: ContextRequest, wanted: int, room: float) -> tuple[list[Span], int]:
    """The last summary and as much of the oldest part as fits, and where that stops.

    The policy will ask again for the rest.
    """
    old, earlier = request.conversation, request.summary.within(room / 2)
    spans = [Span(SUMMARY, earlier.start, earlier.stop)] if earlier else []
    room = left = room - earlier.tokens
    for at in range(old.start, wanted):
        tokens = old.between(at, at + 1).tokens
        if tokens <= left:
            left -= tokens
            joins = bool(spans) and spans[-1].shelf == CONVERSATION and spans[-1].stop == at
            spans.append(Span(CONVERSATION, spans.pop().start if joins else at, at + 1))
        elif tokens <= room:  # anything larger would fit no request, and is passed over
            return spans, at
    return spans, wanted
