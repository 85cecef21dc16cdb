"""A run's fields as users' quick functions see them, within one step."""

from typing import Any

from repertory.actors.calls import context_for
from repertory.actors.definition import Services
from repertory.actors.workflow.definition import Workflow
from repertory.actors.workflow.functions import Inline
from repertory.actors.workflow.state import WorkflowState
from repertory.codecs.errors import CallbackError, InputError
from repertory.codecs.workflow import NO_CHANGE, Change
from repertory.runtime.step import Step


class View:
    """Each call gets a state of its own. Checking an update builds one, which the next call takes."""

    __slots__ = ("_fields", "_typed", "services", "step", "workflow")

    def __init__(self, step: Step[WorkflowState], services: Services, workflow: Workflow[Any]) -> None:
        self.step, self.services, self.workflow = step, services, workflow
        self._fields: dict[str, Any] | None = None
        self._typed: Any = None

    def call(self, function: Inline, extra: Any = None) -> Any:
        fields = self.step.state.run.fields
        typed = None
        if function.takes_state:
            typed = self._typed if self._fields == fields else self.workflow.fields.load(fields)
            self._fields = None
        ctx = context_for(self.step, self.services) if function.takes_context else None
        return function(typed, extra, ctx)

    def checked(self, updates: dict[str, Any] | None) -> Change:
        """Stored updates as a change, or an `InputError` if the fields would no longer be of their type."""
        change = self.workflow.fields.change(updates)
        if change is not NO_CHANGE:
            fields = change.onto(self.step.state.run.fields)
            self._typed, self._fields = self.workflow.fields.load(fields), fields
        return change

    def returned(self, function: Inline, updates: Any) -> Change:
        try:
            return self.checked(self.workflow.fields.stored(updates))
        except InputError as error:
            raise CallbackError(f"what {function.what} returned cannot be kept: {error}") from None
