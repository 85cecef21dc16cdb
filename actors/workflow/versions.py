"""Whether a stored run fits today's definition, after its migration if it has one."""

from functools import partial
from typing import Any

from repertory.actors import children
from repertory.actors.workflow.definition import Workflow
from repertory.actors.workflow.functions import guarded
from repertory.actors.workflow.state import Run, WorkflowState
from repertory.codecs.envelope import builtins_of
from repertory.codecs.errors import InputError, RepertoryError
from repertory.codecs.workflow import END, Leaving, Migrated
from repertory.runtime.step import Step


def bring_up_to_date(step: Step[WorkflowState], workflow: Workflow[Any]) -> str:
    """Returns why the run cannot go on, if it cannot; then nothing has been changed."""
    run = step.state.run
    try:
        today = _migrated(run, workflow)
        for name in (today.state, today.target):
            if name not in workflow.states and name not in ("", END):
                raise InputError(f"it has no state {name!r}")
        for call in step.state.execution.calls.values():
            if (name := today.renamed(call.name, run.state, run.target)) not in workflow.actions:
                raise InputError(f"it has no action {name!r}")
        defaults = workflow.fields.defaults(today.fields)
    except RepertoryError as error:
        origin = f" of version {run.version!r}" if run.version != workflow.version else ""
        return f"this run{origin} does not fit today's {workflow.name}: {error}"
    if defaults or today.version != run.version:
        step.emit(Migrated(today.version, today.state, today.target, today.fields | defaults))
    if _no_longer_rests(run, workflow):
        children.cancel_all(step)
        step.emit(Leaving(run.state))
    return ""


def _no_longer_rests(run: Run, workflow: Workflow[Any]) -> bool:
    """It was waiting, and its state is of another kind now. So it enters that state afresh."""
    state = workflow.states.get(run.state)
    if state is None or run.since is None or run.target:
        return False
    if run.round is None:
        return not state.waits and state.asking is None
    return state.asking is None and not run.round.joined


def _migrated(run: Run, workflow: Workflow[Any]) -> Migrated:
    if run.version == workflow.version or workflow.migrate is None:
        return Migrated(run.version, run.state, run.target, run.fields)
    migrate = workflow.migrate

    def moved(name: str) -> tuple[str, dict[str, Any]]:
        match guarded("migrate", partial(migrate, run.version, name, builtins_of(run.fields))):
            case (str() as state, dict() as fields):
                return state, fields
        raise InputError("migrate must return a state's name and a dict of fields")

    state, fields = moved(run.state)
    target = run.target if run.target in ("", END) else moved(run.target)[0]
    state = END if run.state == END else state
    return Migrated(workflow.version, state, target, workflow.fields.initial(fields))
