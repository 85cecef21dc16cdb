"""Typed errors. Each has a stable code, so a stored failure raises the same type after a restart."""

from typing import Any, ClassVar

from repertory.codecs.record import Value
from repertory.codecs.text import clean_text


class Failure(Value):
    """The stored form of an error."""

    code: str
    message: str
    details: dict[str, Any] = {}

    def error(self, execution_id: str | None = None) -> "RepertoryError":
        error = _BY_CODE.get(self.code, RepertoryError)(self.message, **self.details)
        error.execution_id = execution_id
        return error


class RepertoryError(Exception):
    """The root of all errors that Repertory raises. `details` holds JSON data."""

    code: ClassVar[str] = "error"

    def __init_subclass__(cls, code: str | None = None) -> None:
        if code is not None:
            cls.code = code
            _BY_CODE[code] = cls

    def __init__(self, message: str, **details: Any) -> None:
        super().__init__(message)
        self.details = details
        self.execution_id: str | None = None

    def failure(self) -> Failure:
        return Failure(self.code, clean_text(str(self)), self.details)


_BY_CODE: dict[str, type[RepertoryError]] = {}
_LONGEST_DESCRIPTION = 10_000


def describe(error: BaseException) -> str:
    """One readable line for any exception, even one whose `__str__` raises."""
    try:
        text = str(error)[:_LONGEST_DESCRIPTION]
    except Exception:
        text = ""
    return clean_text(f"{type(error).__name__}: {text}" if text else type(error).__name__)


def failure_of(error: BaseException, culprit: str, kind: type[RepertoryError] | None = None) -> Failure:
    """Our own errors keep their type; any other is blamed on `culprit`."""
    if isinstance(error, RepertoryError):
        return error.failure()
    return Failure((kind or CallbackError).code, f"{culprit} raised {describe(error)}")


# Refusals: nothing was stored.


class DefinitionError(RepertoryError, ValueError, code="definition"):
    """An agent, tool or workflow is defined in a way that cannot run."""


class InputError(RepertoryError, ValueError, code="input"):
    """An address, message or argument is malformed."""


class LimitError(InputError, code="limit"):
    """An input is past a documented limit."""


class NotFoundError(RepertoryError, code="not_found"):
    """No such definition, execution or call."""


class KeyConflictError(RepertoryError, code="key_conflict"):
    """The key was used before with other content."""


class RefusedError(RepertoryError, code="refused"):
    """The actor is not in a state to take this decision, signal or command."""


class BusyError(RefusedError, code="busy"):
    """The address is at work and the message said `if_busy="reject"`."""


class OverloadedError(RepertoryError, code="overloaded"):
    """The address's queue or the system's backlog is full. Try again later."""


class FilteredError(RepertoryError, code="filtered"):
    """Raised by a filter to block a text."""


class DeadlockError(RepertoryError, code="deadlock"):
    """This wait could never end."""


class ClosedError(RepertoryError, code="closed"):
    """The system is not running here. Accepted work goes on when the store is next opened."""


class WaitTimeoutError(RepertoryError, TimeoutError, code="wait_timeout"):
    """`.get(timeout=)` stopped waiting. The execution goes on."""


class NoOutputError(RepertoryError, code="no_output"):
    """`Result.output` was read before the execution completed."""


# Over HTTP.


class UnauthorizedError(RepertoryError, code="unauthorized"):
    """The token is missing or wrong."""


class ForbiddenError(RepertoryError, code="forbidden"):
    """This caller may not do that at this address."""


class UnreachableError(RepertoryError, code="unreachable"):
    """No answer came from the server. It may have taken the message, so send again only with a `key`."""


# Ways in which an execution ends without an output.


class CancelledError(RepertoryError, code="cancelled"):
    """The execution was cancelled or interrupted."""


class DeadlineError(CancelledError, code="deadline"):
    """The execution's deadline passed."""


class ExecutionLimitError(RepertoryError, code="execution_limit"):
    """The execution used up its model calls, tool calls, tokens, steps, hops or depth."""


class NoTransitionError(RepertoryError, code="no_transition"):
    """A workflow is in a state that no guard lets it leave."""


class ToolError(RepertoryError, code="tool_error"):
    """Raised by a tool to tell the model what went wrong. The execution goes on."""


class OutcomeUnknownError(ToolError, code="outcome_unknown"):
    """From a tool that cannot tell whether it took effect. Unless it is idempotent, a person is asked."""


class CallFailedError(RepertoryError, code="call_failed"):
    """A tool or action raised an unexpected exception, or returned what cannot be stored."""


class CallbackError(RepertoryError, code="callback"):
    """A hook, filter, guard, predicate or policy raised."""


class BudgetError(RepertoryError, code="budget"):
    """What a model call requires does not fit its context window."""


class PlanError(RepertoryError, code="plan"):
    """A context policy returned an invalid plan."""


class OutputError(RepertoryError, code="output"):
    """The model gave no usable output: empty, cut off, or not of `output_type`."""


class ModelError(RepertoryError, code="model"):
    """A model call failed. Details may hold `status` and `retry_after` (seconds)."""

    transient: ClassVar[bool] = False


class AuthError(ModelError, code="model_auth"):
    """The key is missing, wrong, or out of credit."""


class ContextLengthError(ModelError, code="model_context_length"):
    """The request was too long. Details may hold the provider's `window` and `tokens`."""


class ModelRefusalError(ModelError, code="model_refusal"):
    """The model declined to answer."""


class RateLimitError(ModelError, code="model_rate_limit"):
    """The provider asked for fewer requests."""

    transient = True


class TransportError(ModelError, code="model_transport"):
    """A broken connection, a timeout, or a server error."""

    transient = True


class MalformedReplyError(ModelError, code="model_malformed_reply"):
    """The reply could not be read, or its stream just stopped. Retried a few times only."""


# The store.


class StoreError(RepertoryError, code="store"):
    """The store could not be read or written."""


class ConflictError(StoreError, code="store_conflict"):
    """A batch's conditions no longer held."""


class StoreFullError(StoreError, code="store_full"):
    """There is no room on the disk."""


class CorruptError(StoreError, code="store_corrupt"):
    """A record or file is damaged. The message names it."""


class FormatError(StoreError, code="store_format"):
    """The store was written in a newer format than this release reads."""


class OwnershipError(StoreError, code="store_owned"):
    """Another process owns the store."""


class HostLostError(StoreError, code="host_lost"):
    """A cluster's host did not answer. The call may or may not have taken effect."""


class ActorError(RepertoryError, code="actor"):
    """The actor itself threw while it handled this message."""
