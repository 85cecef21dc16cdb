"""Tools that are known only once something outside has been asked, such as an MCP server's."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Protocol

from repertory.actors.agent.state import AgentState
from repertory.actors.agent.tools import Tool, by_name
from repertory.codecs.commands import Standing
from repertory.codecs.errors import DefinitionError, RepertoryError, describe
from repertory.codecs.text import clean_text
from repertory.runtime.effects import Effect
from repertory.runtime.step import Step

_KEY = "tools"
_FIRST_DELAY = 0.5
_LONGEST_DELAY = 60.0


class OpenToolSet(Protocol):
    @property
    def tools(self) -> Sequence[Tool] | None:
        """None until it has loaded. When the tools change it is another list, never an edited one."""

    async def load(self) -> None: ...

    async def close(self) -> None: ...


class ToolSet:
    """An entry of `tools=` that stands for several. A system opens it once, for all its agents."""

    def open(self) -> OpenToolSet:
        """It must not block: the work belongs in `load`."""
        raise NotImplementedError


class ToolLoader:
    """Holds an agent's executions back until its sets have loaded. It stores nothing: manifests do."""

    def __init__(
        self, owner: str, entries: Sequence[object], offer: Callable[[Mapping[str, Tool]], None]
    ) -> None:
        self._owner, self._offer = owner, offer
        self._fixed = [each for each in entries if isinstance(each, Tool)]
        self.sets = [each for each in entries if isinstance(each, ToolSet)]
        self._offered: list[Sequence[Tool] | None] = []
        self._cause, self._retry_at, self._delay = "", 0.0, _FIRST_DELAY

    def load(self, step: Step[AgentState]) -> Standing | None:
        """How the execution stands while its tools are not ready; None once they are."""
        opened = [step.shell.resource(each, each.open) for each in self.sets]
        listed = [each.tools for each in opened]
        if listed == self._offered:
            return None
        if None in listed:
            if _KEY not in step.effects and step.past(self._retry_at) and step.acquire():
                step.run(_KEY, partial(self._load, opened))
            return _meanwhile(step.state, Standing("retrying" if self._cause else "running", self._cause))
        try:
            self._offer(by_name([*self._fixed, *(t for tools in listed for t in tools or ())], self._owner))
        except DefinitionError as clash:
            return _meanwhile(step.state, Standing("blocked", f"{clash}; give one a prefix"))
        self._offered = listed
        return None

    async def _load(self, opened: Sequence[OpenToolSet], effect: Effect) -> None:
        try:
            for each in opened:
                if each.tools is None:
                    await each.load()
        except Exception as error:
            cause = clean_text(str(error)) if isinstance(error, RepertoryError) else describe(error)
            self._cause = f"the tools of {self._owner} did not load: {cause}"
            now = effect.actor.shell.world.now()
            if self._retry_at <= now:  # many executions may have shared this attempt
                self._retry_at, self._delay = now + self._delay, min(self._delay * 2, _LONGEST_DELAY)


def _meanwhile(state: AgentState, standing: Standing) -> Standing:
    """An execution that waits for a person goes on saying so, until the person answers."""
    before, pending = state.execution.standing, state.execution.pending
    if before.status in ("suspended", "resolution_required") and pending == before.pending:
        return before
    return Standing(standing.status, standing.reason, pending)
