"""What a state that asks children is given and gives back."""

from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

from repertory.actors.definition import Definition
from repertory.codecs.commands import Outcome
from repertory.codecs.envelope import builtins_of
from repertory.codecs.errors import RepertoryError
from repertory.codecs.workflow import Request


@dataclass(frozen=True)
class Ask:
    """One message to a child: an agent, a workflow or any other definition, or its name."""

    to: Definition[Any] | str
    message: Any
    _: KW_ONLY
    member: str = ""
    """Asks with the same member go to one child, which keeps its history for this run. Others are fresh."""
    tag: Any = None
    """JSON data that comes back on the reply."""
    filtered: bool = False
    """It is made from the workflow's `filtered` fields, so the system's input filters do not run again."""


class Reply:
    """How one `Ask` ended. `index` is its place among all that the state has asked."""

    def __init__(self, index: int, request: Request, outcome: Outcome, to: Definition[Any] | None) -> None:
        self.index, self.name, self.member = index, request.name, request.member
        self.agent = outcome.agent or request.name  # differs from `name` for a handoff runner
        self.tag = builtins_of(request.tag)
        self.address, self.usage = outcome.address, outcome.usage
        self._outcome, self._answerer = outcome, to

    def __repr__(self) -> str:
        return f"<Reply {self.index} from {self.name}: {self.error or self._outcome.output!r:.200}>"

    @property
    def error(self) -> RepertoryError | None:
        failure = self._outcome.failure
        return None if failure is None else failure.error(self._outcome.execution_id)

    @cached_property
    def output(self) -> Any:
        """Raises the child's error, if it has one."""
        if error := self.error:
            raise error
        data = builtins_of(self._outcome.output)
        return data if self._answerer is None else self._answerer.output(data)
