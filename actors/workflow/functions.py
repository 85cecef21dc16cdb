"""Users' functions in a workflow: actions, which run as effects, and quick ones, which run inline."""

from collections.abc import Callable
from datetime import timedelta
from functools import partial
from types import CoroutineType, GeneratorType
from typing import Any, TypedDict, Unpack

from repertory.actors.calls import Operation, ToolContext
from repertory.actors.signatures import hint_of, parameters_of
from repertory.actors.state import CallState
from repertory.actors.workflow.fields import Fields
from repertory.codecs.errors import CallbackError, DefinitionError, RepertoryError, StoreError, describe
from repertory.codecs.values import seconds
from repertory.runtime.effects import is_async

_LONGEST_BACKOFF = 3600.0


class ActionOptions(TypedDict, total=False):
    idempotent: bool
    """It may run again, under the same `idempotency_key`, when a crash hides its outcome."""
    reconcile: Callable[..., Any] | None
    """Asked after such a crash, with the action's arguments: the updates, or `NOT_PERFORMED`."""
    timeout: float | timedelta | None
    retries: int
    """How many more times it runs if it fails."""
    backoff: float | timedelta
    """The pause before the first retry. It doubles for each one after that, up to an hour."""
    max_concurrency: int | None


class Action:
    """A function with options of its own, for `exit=`. Other actions take them as keywords."""

    def __init__(self, function: Callable[..., Any], **options: Unpack[ActionOptions]) -> None:
        self.function, self.options = function, options


class Function:
    """It takes the state, then perhaps one more value, and `ctx` in any place."""

    def __init__(self, function: Callable[..., Any], what: str, extra: bool) -> None:
        if not callable(function):
            raise DefinitionError(f"{what} must be a function, not {function!r:.80}")
        self.function, self.what = function, what
        self._order: list[int] = []  # for each parameter, its place in (state, extra, ctx)
        self._keyword = ""
        self._extra = ""
        places = [1, 0] if extra else [0]
        for parameter in parameters_of(function):
            positional = parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
            required = parameter.default is parameter.empty
            if parameter.name == "ctx" or parameter.annotation is ToolContext:
                if positional and required:
                    self._order.append(2)
                else:
                    self._keyword = parameter.name
            elif positional and required and places:
                self._order.append(places.pop())
                self._extra = parameter.name if self._order[-1] == 1 else ""
            elif required and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise DefinitionError(f"{what} takes {parameter.name!r}, for which there is no value")
        self.takes_state = 0 in self._order
        self.takes_context = 2 in self._order or bool(self._keyword)

    def extra_hint(self) -> Any:
        """The annotation of the parameter that takes the extra value."""
        extras = [each for each in parameters_of(self.function) if each.name == self._extra]
        return hint_of(extras[0], self.what) if extras else Any

    def bind(self, state: Any, extra: Any, ctx: ToolContext | None) -> Callable[[], Any]:
        values = (state, extra, ctx)
        named = {self._keyword: ctx} if self._keyword else {}
        return partial(self.function, *[values[place] for place in self._order], **named)


class Inline(Function):
    """A guard or the like. Its outcome becomes a fact; until then it may be called again."""

    def __init__(self, function: Callable[..., Any], what: str, extra: bool = False) -> None:
        super().__init__(function, what, extra)
        if is_async(function):
            raise DefinitionError(f"{what} must be a plain, quick function; do slow work in an action")

    def __call__(self, state: Any, extra: Any, ctx: ToolContext | None) -> Any:
        return guarded(self.what, self.bind(state, extra, ctx))


def guarded(what: str, code: Callable[[], Any]) -> Any:
    """Run users' code inside the actor. Whatever goes wrong comes out as a `RepertoryError`."""
    try:
        value = code()
        if type(value) is CoroutineType:
            value.close()
            raise CallbackError(f"{what} returned a coroutine; do slow work in an action")
        return list(value) if type(value) is GeneratorType else value
    except StoreError as error:  # of some other store: ours would retry the step
        raise CallbackError(f"{what} raised {describe(error)}") from None
    except RepertoryError:
        raise
    except (Exception, SystemExit) as error:
        raise CallbackError(f"{what} raised {describe(error)}", cause=type(error).__name__) from None


class ActionCall(Operation):
    """An action as `calls.drive` runs it. Its arguments are the stored fields and the extra value."""

    def __init__(self, name: str, action: Action, fields: Fields, extra: bool, idempotent: bool) -> None:
        options = action.options
        if unknown := options.keys() - ActionOptions.__annotations__.keys():
            raise DefinitionError(f"an action has no option {min(unknown)!r}")
        self.name, self.function, self._fields = name, action.function, fields
        self.reconcile = options.get("reconcile")
        self.idempotent = options.get("idempotent", idempotent and self.reconcile is None)
        self.timeout = seconds(options.get("timeout"), "timeout")
        self.retries = check_count(options.get("retries", 0), f"retries of {name}", least=0)
        self._backoff = seconds(options.get("backoff", 1.0), "backoff") or 0.0
        if (limit := options.get("max_concurrency")) is not None:
            self.max_concurrency = check_count(limit, f"max_concurrency of {name}")
        self.main = Function(self.function, f"action {name}", extra)
        self._asker = Function(self.reconcile, f"reconcile of {name}", extra) if self.reconcile else self.main

    def bind(self, function: Callable[..., Any], ctx: ToolContext, arguments: Any) -> Callable[[], Any]:
        taker, (fields, extra) = self.main if function is self.function else self._asker, arguments
        return taker.bind(self._fields.load(fields) if taker.takes_state else None, extra(), ctx)

    def shown(self, call: CallState) -> dict[str, Any]:
        return {}

    def stored(self, value: Any) -> Any:
        return self._fields.stored(value)

    def pause(self, failures: int) -> float:
        return min(self._backoff * 2.0 ** min(failures, 32), max(self._backoff, _LONGEST_BACKOFF))


def check_count(value: Any, what: str, least: int = 1) -> int:
    if type(value) is not int or value < least:
        raise DefinitionError(f"{what} must be an integer, {least} or more, not {value!r:.80}")
    return value
