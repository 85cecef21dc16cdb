"""`SharedFindings`: peers take turns, each reading what the others found and adding its own."""

from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any, Literal

import msgspec

from repertory.actors.definition import Definition
from repertory.actors.patterns.answers import as_text, members, request_field
from repertory.actors.workflow.asks import Ask, Reply
from repertory.actors.workflow.definition import Workflow
from repertory.actors.workflow.functions import check_count, guarded
from repertory.codecs.errors import DefinitionError
from repertory.codecs.values import plain
from repertory.codecs.workflow import END

Stop = Literal["predicate", "max_cycles", "timeout"]


class Finding(msgspec.Struct, frozen=True):
    agent: str
    content: Any
    """Text, or a typed output as JSON data."""
    cycle: int
    """Counts from 1."""


class FindingsResult(msgspec.Struct, frozen=True):
    findings: list[Finding]
    stopped_by: Stop
    cycles: int
    """How many were begun."""


class _State(msgspec.Struct):
    request: str
    findings: list[Finding] = []
    read: dict[str, int] = {}  # how many findings there were after each peer's last turn
    cycle: int = 1
    stopped_by: Stop | None = None


def default_prompt(request: str, unread: Sequence[Finding], cycle: int) -> str:
    news = "\n".join(f"- {each.agent} (cycle {each.cycle}): {as_text(each.content)}" for each in unread)
    return (
        f"You and your peers take turns on this request:\n{request}\n\n"
        f"New findings by your peers:\n{news or '(none)'}\n\n"
        f"This is cycle {cycle}. Reply with what you can add."
    )


class SharedFindings(Workflow[FindingsResult]):
    """A peer's output is its finding. A list is several, and an empty one is none."""

    def __init__(
        self,
        name: str,
        peers: Iterable[Definition[Any]],
        *,
        until: Callable[[list[Finding]], bool] = lambda findings: False,
        max_cycles: int = 3,
        timeout: float | timedelta | None = None,
        prompt: Callable[[str, Sequence[Finding], int], Any] = default_prompt,
    ) -> None:
        """`until` is asked after every turn. A peer keeps its history, so `prompt` gets only the unread."""
        self._peers = members(peers, f"the peers of {name}")
        if len({each.name for each in self._peers}) < len(self._peers):
            raise DefinitionError(f"two peers of {name} have one name")
        if not callable(until) or not callable(prompt):
            raise DefinitionError(f"until and prompt of {name} must be functions")
        self._until, self._prompt = until, prompt
        self._max_cycles = check_count(max_cycles, f"max_cycles of {name}")
        super().__init__(
            name,
            _State,
            input=request_field,
            filtered=["request"],
            output=lambda state: FindingsResult(state.findings, state.stopped_by or "timeout", state.cycle),
            output_type=FindingsResult,
            append=["findings"],
            merge=["read"],
            max_steps=max_cycles * len(self._peers),
        )
        self.ask_state(
            "cycle", lambda state: self._turn(state, [], 0, 1), uses=self._peers, on_reply=self._take_findings
        )
        self.transition("cycle", END)
        if timeout is not None:
            self.transition("cycle", END, after=timeout)

    def _turn(self, state: _State, findings: list[Finding], seat: int, cycle: int) -> Ask:
        peer = self._peers[seat]
        unread = findings[state.read.get(peer.name, 0) :]
        others = [each for each in unread if each.agent != peer.name]
        prompt = self._prompt(state.request, others, cycle)
        return Ask(peer, prompt, member=peer.name, tag=seat, filtered=True)

    def _take_findings(self, state: _State, reply: Reply) -> list[Any]:
        output = plain(reply.output, f"the output of {reply.name}")
        contents = output if isinstance(output, list) else [output]
        new = [Finding(reply.name, each, state.cycle) for each in contents if each not in ("", None)]
        findings = [*state.findings, *new]
        updates = {"findings": new, "read": {reply.name: len(findings)}}
        seat = (reply.tag + 1) % len(self._peers)
        cycle = state.cycle if seat else state.cycle + 1
        if guarded(f"until of {self.name}", lambda: self._until(list(findings))):
            return [{**updates, "stopped_by": "predicate"}]
        if cycle > self._max_cycles:
            return [{**updates, "stopped_by": "max_cycles"}]
        return [{**updates, "cycle": cycle}, self._turn(state, findings, seat, cycle)]
