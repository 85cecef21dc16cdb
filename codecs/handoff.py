"""What a handoff runner and its agents tell each other, and the facts that only a runner records."""

from typing import Literal, get_args

from repertory.codecs.context import Edit, Item
from repertory.codecs.errors import DefinitionError
from repertory.codecs.record import Record, Value

Rule = Literal["required", "opt_out", "opt_in", "forbidden"]


class HandoffPolicy(Value, kw_only=True):
    """What crosses an edge. The model chooses for `opt_out`, which crosses by default, and `opt_in`."""

    request: Rule = "required"
    history: Rule = "opt_out"
    tool_exchanges: Rule = "opt_out"
    knowledge: Rule = "opt_in"

    def __post_init__(self) -> None:
        for category, rule in self.rules.items():
            if rule not in get_args(Rule):
                raise DefinitionError(f"{category} is one of {', '.join(get_args(Rule))}, not {rule!r}")

    @property
    def rules(self) -> dict[str, Rule]:
        return {category: getattr(self, category) for category in self.__struct_fields__}


class Offer(Value):
    """An edge, as its source sees it."""

    target: str
    description: str
    policy: HandoffPolicy = HandoffPolicy()

    @property
    def tool(self) -> str:
        return f"transfer_to_{self.target}"


class Seat(Value):
    """What an agent is told when a runner gives it control."""

    offers: tuple[Offer, ...] = ()
    handed: bool = False  # its input is a handoff's note, not the user's request
    request_at: int | None = None  # where it holds the request, if control has come back within the turn


class Transfer(Value):
    """How a source ends in place of an answer."""

    target: str
    responsibility: str
    items: tuple[Item, ...] = ()
    input_at: int = 0


class Activated(Record, tag="activated"):
    """The main agent is in control: the address is new, or its context was reset."""

    agent: str


class HandedOver(Record, tag="handed_over"):
    source: str
    target: str
    responsibility: str


class EditOwed(Record, tag="edit_owed"):
    """These agents get the edit with their next input."""

    agents: tuple[str, ...]
    edit: Edit
