"""What a model is told of a tool, and what the tool is given."""

import enum
import re
from dataclasses import dataclass
from datetime import date
from functools import partial
from typing import Annotated, Literal

import msgspec
import pydantic
import pytest

from repertory import Agent, ToolContext, errors, tool
from tests.agent.rig import ALICE, PATIENCE, calling


class Size(enum.Enum):
    SMALL = "small"
    LARGE = "large"


class Box(msgspec.Struct):
    size: Size
    count: int = 1


@dataclass
class Crate:
    size: Size
    count: int = 1


class Parcel(pydantic.BaseModel):
    size: Size
    count: int = 1


@dataclass
class Pallet:
    parcels: list[Parcel]


def use(rig, function, *arguments):
    """The tool as the provider saw it, and the result of a call with each set of arguments."""
    with rig.open(rig.agent(tool(function, name="it"))) as system:
        outputs = [system.ref(ALICE).ask(calling(it=each)).get(PATIENCE).output for each in arguments]
    return rig.server.requests[0].json["tools"][0]["function"], *outputs


def test_hints_defaults_and_the_docstring_make_the_schema(rig):
    def ship(
        ctx: ToolContext,
        order: str,
        weight: Annotated[float, "In kilograms."],
        size: Size = Size.SMALL,
        *,
        speed: Literal["fast", "slow"] = "slow",
        day: date | None = None,
    ):
        """Ship an order.

        Args:
            order: The order's number.
        """
        return repr((ctx.address, order, weight, size.name, speed, day))

    least = {"order": "7", "weight": 2}
    spec, defaults, given = use(rig, ship, least, least | {"size": "large", "day": "2030-01-02"})
    schema, properties = spec["parameters"], spec["parameters"]["properties"]
    assert spec["description"] == "Ship an order."
    assert (schema["required"], schema["additionalProperties"]) == (["order", "weight"], False)
    assert set(properties) == {"order", "weight", "size", "speed", "day"}
    assert properties["order"] == {"type": "string", "description": "The order's number."}
    assert properties["weight"] == {"type": "number", "description": "In kilograms."}
    assert (sorted(properties["size"]["enum"]), properties["size"]["default"]) == (
        ["large", "small"],
        "small",
    )
    assert properties["speed"]["enum"] == ["fast", "slow"]
    assert defaults == repr((ALICE, "7", 2.0, "SMALL", "slow", None))
    assert given == repr((ALICE, "7", 2.0, "LARGE", "slow", date(2030, 1, 2)))


@pytest.mark.parametrize(
    "docstring",
    [
        "Look up.\n\nArgs:\n    order: Its number.\n\nReturns:\n    Its state.",
        "Look up.\n\nParameters\n----------\norder : str\n    Its number.\n",
        "Look up.\n\n:param order: Its number.\n",
    ],
)
def test_each_usual_style_of_docstring_is_read(rig, docstring):
    def look_up(order: str): ...

    look_up.__doc__ = docstring
    spec, _ = use(rig, look_up, {"order": "7"})
    assert spec["description"] == "Look up."
    assert spec["parameters"]["properties"]["order"]["description"] == "Its number."


@pytest.mark.parametrize("kind", [Box, Crate, Parcel])
def test_structured_arguments_and_results(rig, kind):
    def double(item: kind):
        assert type(item) is kind and item.size is Size.LARGE
        return kind(size=item.size, count=2 * item.count)

    spec, good, bad = use(rig, double, {"item": {"size": "large"}}, {"item": {"size": "huge"}})
    item = spec["parameters"]["properties"]["item"]
    assert (item["required"], item["properties"]["count"]["default"]) == (["size"], 1)
    assert item["properties"]["size"]["$ref"] == "#/$defs/Size" and "Size" in spec["parameters"]["$defs"]
    assert good == '{"size":"large","count":2}'
    assert bad.startswith("Error: Invalid arguments for it: item:") and "size" in bad


def test_libraries_mix_in_one_signature(rig):
    def load(pallet: Pallet, box: Box, parcel: Parcel):
        return [pallet.parcels[0].size.name, box.size.name, parcel.size.name]

    small = {"size": "small"}
    spec, output = use(rig, load, {"pallet": {"parcels": [small]}, "box": small, "parcel": small})
    assert output == '["SMALL","SMALL","SMALL"]'
    schema = spec["parameters"]
    assert set(re.findall(r"#/\$defs/(\w+)", str(schema))) == set(schema["$defs"])


def test_constraints_are_shown_and_enforced(rig):
    def pay(cents: Annotated[int, msgspec.Meta(gt=0)], note: str = pydantic.Field("", max_length=3)):
        return cents

    spec, free, wordy = use(rig, pay, {"cents": 0}, {"cents": 1, "note": "long"})
    properties = spec["parameters"]["properties"]
    assert (properties["cents"]["exclusiveMinimum"], properties["note"]["maxLength"]) == (0, 3)
    assert free.startswith("Error: Invalid arguments for it: cents:")
    assert wordy.startswith("Error: Invalid arguments for it: note:")


def test_a_default_factory_makes_a_value_for_each_call(rig):
    def collect(item: str, seen: list[str] = pydantic.Field(default_factory=list)):  # noqa: B008
        seen.append(item)
        return seen

    assert use(rig, collect, {"item": "a"}, {"item": "b"})[1:] == ('["a"]', '["b"]')


class Till:
    def total(self, cents: int, tax: int = 0):
        return cents + tax

    async def __call__(self, cents: int):
        return cents


@pytest.mark.parametrize(
    ("function", "output"), [(Till().total, "5"), (partial(Till().total, tax=2), "7"), (Till(), "5")]
)
def test_any_callable_is_a_tool(rig, function, output):
    assert use(rig, function, {"cents": 5})[1] == output


def test_a_tool_can_still_be_called():
    assert tool(idempotent=True)(Till().total)(1, tax=2) == 3


def takes_anything(*orders): ...
def takes_a_till(till: Till): ...
def takes_nothing_known(order: "Missing"): ...  # noqa: F821
def yields():
    yield


@pytest.mark.parametrize(
    ("tools", "cause"),
    [
        ([takes_anything], r"\*orders"),
        ([takes_a_till], "parameter till of takes_a_till"),
        ([takes_nothing_known], "Missing"),
        ([yields], "returns its result"),
        ([lambda: 1], "<lambda>"),
        ([Till().total, Till().total], "two tools named 'total'"),
    ],
)
def test_a_function_that_cannot_be_a_tool_is_refused_where_it_is_listed(tools, cause):
    with pytest.raises(errors.DefinitionError, match=cause):
        Agent("desk", "ollama:none", tools=tools)
