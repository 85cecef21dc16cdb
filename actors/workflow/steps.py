"""A workflow's loop. It goes round until something must be waited for.

where the run is        what is owed                               then
----------------------  -----------------------------------------  ------------------------
its work has failed     a transition on failure                    leave, or fail the run
an action is owed       run it, with retries; merge its updates    go on
a target is chosen      enter it                                   its entry action is owed
at END                  the output                                 complete
a state that asks       a kept event, a due timer; its children    leave when they are joined
any other               an automatic transition                    leave
a wait state            a kept event, a due timer                  leave, or rest
"""

import logging
from functools import partial
from typing import Any

from msgspec.structs import replace

from repertory.actors import calls, children
from repertory.actors.state import RUNNING, CallState
from repertory.actors.workflow import rounds
from repertory.actors.workflow.functions import ActionCall, Inline
from repertory.actors.workflow.graph import AFTER, AUTOMATIC, FAILURE, ON, State, Transition
from repertory.actors.workflow.state import Run
from repertory.actors.workflow.view import View
from repertory.codecs import errors
from repertory.codecs import workflow as facts
from repertory.codecs.commands import Signal, Standing
from repertory.codecs.errors import Failure, InputError, RepertoryError
from repertory.codecs.values import seconds
from repertory.codecs.workflow import END

log = logging.getLogger("repertory")

_LONGEST_QUIET_WAIT = 10.0  # through a longer backoff, callers are told that the run is retrying


def drive(view: View) -> Standing | None:
    """How the run stands; None when it has reached END."""
    run, execution = view.step.state.run, view.step.state.execution
    while run.state != END:
        standing = None
        if run.failure is not None and not run.target:
            _recover(view, run, run.failure)
        elif execution.calls:
            standing = _act(view, run, next(iter(execution.calls.values())))
        elif run.target or not run.state:
            _enter(view, run, run.target or next(iter(view.workflow.states)), run.trigger)
        else:
            standing = _stay(view, run, view.workflow.states[run.state])
        if standing is not None:
            return standing
    return None


# Actions


def _act(view: View, run: Run, call: CallState) -> Standing | None:
    step, (action, way) = view.step, view.workflow.actions[call.name]
    if call.phase != "done":
        if run.backoff is not None and call.phase == "ready" and not step.past(run.backoff.due):
            quiet = action.pause(run.failures - 1) <= _LONGEST_QUIET_WAIT
            return RUNNING if quiet else Standing("retrying", run.backoff.cause)
        extra = partial(_extra, way, run.visit, run.payload, run.failure)
        if standing := calls.drive(step, view.services, call, action, (run.fields, extra)):
            return standing
    if call.failure is not None or call.error is not None:
        failure = call.failure or Failure(errors.CallFailedError.code, f"{call.name} failed: {call.error}")
        return _action_failed(view, run, action, failure)
    try:
        change = view.checked(call.value)
    except InputError as error:
        message = f"{call.name} ran, but what it returned cannot be kept: {error}"
        return _action_failed(view, run, None, Failure(errors.CallFailedError.code, message))
    step.emit(facts.Acted(change))
    return None


def _action_failed(view: View, run: Run, action: ActionCall | None, failure: Failure) -> Standing | None:
    step = view.step
    if action is not None and run.failures < action.retries:
        step.emit(facts.BackedOff(step.now + action.pause(run.failures), failure.message))
    elif run.target:
        raise failure.error()
    else:
        step.emit(facts.Stumbled(failure))
    return None


def _extra(way: Transition | None, visit: str, payload: Any, failure: Failure | None) -> Any:
    """An action's second argument."""
    if way is None:
        return visit
    return failure.error() if failure is not None else way.load(payload)


# Staying in a state


def _stay(view: View, run: Run, state: State) -> Standing | None:
    if state.asking is not None and not (run.round is not None and run.round.joined):
        return _ask(view, run, state)
    if run.since is None or not state.waits:
        for way in state.ways.get(AUTOMATIC, ()):
            if way.guard is None or view.call(way.guard):
                leave(view, way)
                return None
        if not state.waits:
            raise errors.NoTransitionError(f"no guard lets the run out of state {state.name!r}")
    timers = _listen(view, run, state)
    if timers is None:
        return None
    if not (timers or state.events):
        raise errors.NoTransitionError(f"no guard lets the run out of state {state.name!r} when time is up")
    awaited = " or ".join([*state.events, *(["a timer"] if timers else [])])
    return Standing("waiting", f"{state.name} waits for {awaited}", wait=run.visit)


def _ask(view: View, run: Run, state: State) -> Standing | None:
    assert state.asking is not None
    if _listen(view, run, state) is None:
        return None
    before = run.fields
    try:
        standing = rounds.drive(view, state.asking)
    except RepertoryError as error:
        view.step.emit(facts.Stumbled(error.failure()))
        return None
    if standing is None or (run.fields is not before and _listen(view, run, state) is None):
        return None
    if standing.status != "running" and state.events and not standing.wait:
        return replace(standing, wait=run.visit)
    return standing


def _listen(view: View, run: Run, state: State) -> int | None:
    """Leave by a kept event or a due timer and return None, or else say how many timers are set."""
    step = view.step
    if run.since is None:
        step.emit(facts.Waited(step.now))
    assert run.since is not None
    for place, signal in enumerate(run.kept):
        if way := _way_for_kept(view, state, signal):
            leave(view, way, place)
            return None
    timers = [(run.since + _delay(view, way), way) for way in state.ways.get(AFTER, ())]
    for passed, (due, way) in enumerate(sorted(timers, key=lambda timer: timer[0])):
        if not step.past(due):
            return len(timers) - passed
        if way.guard is None or view.call(way.guard):
            leave(view, way)
            return None
    return 0


def _delay(view: View, way: Transition) -> float:
    if isinstance(way.after, Inline):
        return seconds(view.call(way.after), way.after.what) or 0.0
    return way.after or 0.0


def way_for(view: View, state: State, signal: Signal) -> Transition | None:
    """The transition that takes a signal. Raises if its payload does not fit or a guard raises."""
    for way in state.ways.get(ON + signal.event, ()):
        try:
            payload = way.load(signal.payload)
        except InputError as error:
            raise InputError(f"the payload of {signal.event!r} does not fit: {error}") from None
        if way.guard is None or view.call(way.guard, payload):
            return way
    return None


def _way_for_kept(view: View, state: State, signal: Signal) -> Transition | None:
    try:
        return way_for(view, state, signal)
    except RepertoryError as error:
        log.warning("%s cannot use an early %r: %s", view.step.address, signal.event, error.code)
        return None


# Moving


def _recover(view: View, run: Run, failure: Failure) -> None:
    for way in view.workflow.states[run.state].ways.get(FAILURE, ()):
        if way.guard is None or view.call(way.guard, failure.error()):
            return leave(view, way)
    raise failure.error()


def leave(view: View, way: Transition, signal: int | None = None) -> None:
    step, exit = view.step, view.workflow.states[way.source].exit
    if exit is None and way.action is None and signal is None and not step.state.execution.children:
        return _enter(view, step.state.run, way.target, way.trigger)
    children.cancel_all(step)
    prefix = step.new_id("call")
    owed = {f"{prefix}_{index}": each.name for index, each in enumerate((exit, way.action)) if each}
    step.emit(facts.Leaving(way.target, way.trigger, owed, signal))


def _enter(view: View, run: Run, target: str, trigger: str) -> None:
    step, workflow = view.step, view.workflow
    if target == END:
        return step.emit(facts.Entered(END, source=run.state, trigger=trigger))
    if run.steps >= workflow.max_steps:
        raise errors.ExecutionLimitError(
            f"the run took max_steps={workflow.max_steps:,} steps without a rest, and was to enter {target!r}"
        )
    acts = workflow.states[target].entry is not None
    step.emit(facts.Entered(target, step.new_id("visit"), acts, run.state, trigger))
