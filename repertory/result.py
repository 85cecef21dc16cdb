"""How an execution ended, or why it rests."""

from typing import Any, Generic

from msgspec.structs import replace

from repertory.actors.definition import Definition, Output
from repertory.codecs.addresses import name_of
from repertory.codecs.commands import Outcome, Pending, Status
from repertory.codecs.envelope import builtins_of
from repertory.codecs.errors import NoOutputError, RepertoryError
from repertory.codecs.messages import Usage

Definitions = dict[str, Definition[Any]]


class Result(Generic[Output]):
    def __init__(self, outcome: Outcome, definitions: Definitions, key: str = "") -> None:
        self.outcome = outcome
        self.key = key
        """In `on_result`: the same each time that one notification is repeated."""
        self._definitions = definitions
        self._output: Any = None

    def __repr__(self) -> str:
        detail = (
            self.outcome.output if self.status == "completed" else self.error or self.reason or self.pending
        )
        return f"<Result {self.status} at {self.address}: {detail!r:.200}>"

    @property
    def status(self) -> Status:
        return self.outcome.standing.status

    @property
    def output(self) -> Output:
        """Raises the execution's error, or `NoOutputError` while it has not ended."""
        if error := self.error:
            raise error
        if self.status != "completed":
            waits = self.reason or ", ".join(f"{each.tool} needs {each.needs}" for each in self.pending)
            early = NoOutputError(f"there is no output yet: the execution is {self.status} ({waits})")
            early.execution_id = self.execution_id
            raise early
        if self._output is None:
            definition, data = self._definitions.get(self.agent), builtins_of(self.outcome.output)
            self._output = data if definition is None else definition.output(data)
        output: Output = self._output
        return output

    @property
    def error(self) -> RepertoryError | None:
        """Why it failed or was cancelled. A future raises this; `on_result` and events are given it."""
        failure = self.outcome.failure
        return None if failure is None else failure.error(self.execution_id)

    @property
    def reason(self) -> str:
        """Why it rests; or, once completed, that the answer was cut off."""
        return self.outcome.standing.reason

    @property
    def pending(self) -> list[Pending]:
        standing = self.outcome.standing
        return [replace(each, arguments=builtins_of(each.arguments)) for each in standing.pending]

    @property
    def wait(self) -> str:
        """Names the wait of a waiting workflow, for `signal(wait=)`."""
        return self.outcome.standing.wait

    @property
    def state(self) -> str:
        """The state that an unfinished workflow is in."""
        return self.outcome.state

    @property
    def fields(self) -> Any:
        """An unfinished workflow's fields, as a dict of JSON data. None in `ref.events()` and for others."""
        return builtins_of(self.outcome.fields)

    @property
    def usage(self) -> Usage:
        return self.outcome.usage

    @property
    def address(self) -> str:
        return self.outcome.address

    @property
    def execution_id(self) -> str:
        return self.outcome.execution_id

    @property
    def context(self) -> Any:
        return builtins_of(self.outcome.context)

    @property
    def agent(self) -> str:
        """The name of the definition that answered."""
        return self.outcome.agent or name_of(self.address)
