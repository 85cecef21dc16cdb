"""What a kind of actor gives the shell."""

from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

import msgspec

from repertory.codecs.commands import Mail, Submit
from repertory.runtime.world import World

if TYPE_CHECKING:
    from repertory.runtime.step import Step


class State(msgspec.Struct, kw_only=True, gc=False):
    """The fold of a journal. It holds nothing for each past turn, and no cycle for the collector."""

    incarnation: str = ""
    root: str = ""
    outbox: dict[str, list[Mail]] = {}


S = TypeVar("S", bound=State)
Applier = Callable[[Any, Any], None]


class Behaviour(Generic[S]):
    """Deterministic: time, ids and the state of effects all come in through the step."""

    kind: ClassVar[str]
    state_type: ClassVar[type[Any]]
    layout: ClassVar[int] = 1
    """Raise it when the state's fields or meaning change; older snapshots are then ignored."""
    appliers: ClassVar[Mapping[type, Applier]]
    """For each fact, what it does to the state. These use no definition and no user code."""

    def screen(self, world: World, submit: Submit) -> Awaitable[Submit] | None:
        """Work to do on an input before it is admitted, if there is any."""
        return None

    def decide(self, step: "Step[S]", message: Any) -> None:
        """Take one message. To refuse it, raise a `RepertoryError` before emitting anything."""
        raise NotImplementedError

    def advance(self, step: "Step[S]") -> None:
        """Do what the state still owes, and say how the actor stands.

        It ends every step, the first after a restart included, so recovery needs no code of its own.
        """
        raise NotImplementedError


def unchanged(state: Any, fact: Any) -> None:
    """The applier of a fact that is only kept for the record."""
