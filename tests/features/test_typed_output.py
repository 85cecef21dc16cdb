"""`output_type`."""

import dataclasses
import datetime
import enum
import subprocess
import sys
import uuid
from pathlib import Path
from typing import Annotated, Literal, TypedDict

import msgspec
import pydantic
import pytest
from feature_kit import WAIT, all_wires, ask, seen

from repertory import Agent
from repertory.errors import DefinitionError, OutputError
from repertory.testing import ScriptedModel, call

DAY = datetime.date(2026, 5, 17)


class Struct(msgspec.Struct, rename="camel"):
    due_day: datetime.date
    cents: Annotated[int, msgspec.Meta(gt=0)]


@dataclasses.dataclass
class Data:
    due: datetime.date
    parts: list["Data"]


class Typed(TypedDict):
    due: datetime.date


class Model(pydantic.BaseModel):
    due: datetime.date = pydantic.Field(alias="dueDay")


class Mood(enum.Enum):
    GLAD = "glad"


CASES = [
    (Struct, '{"dueDay": "2026-05-17", "cents": 5}', Struct(DAY, 5)),
    (
        Data,
        '{"due": "2026-05-17", "parts": [{"due": "2026-05-17", "parts": []}]}',
        Data(DAY, [Data(DAY, [])]),
    ),
    (Typed, '```json\n{"due": "2026-05-17"}\n```', {"due": DAY}),
    (Model, '{"dueDay": "2026-05-17"}', Model(dueDay=DAY)),
    (list[Model], '{"response": [{"dueDay": "2026-05-17"}]}', [Model(dueDay=DAY)]),
    (dict[int, str], '{"1": "a"}', {1: "a"}),
    (Mood, '{"response": "glad"}', Mood.GLAD),
    (Literal["yes", "no"], '"no"', "no"),
    (Struct | None, '{"response": null}', None),
    (bool, '{"response": false}', False),
]


@pytest.mark.parametrize(("hint", "reply", "expected"), CASES, ids=[str(case[0]) for case in CASES])
def test_the_output_is_typed_and_the_same_after_a_restart(host, hint, reply, expected):
    result = ask(host.open(Agent("chat", ScriptedModel([reply]), output_type=hint)), "Go")
    for output in (result.output, host.restart().result(result.execution_id).get(WAIT).output):
        assert (type(output), output) == (type(expected), expected)


def test_a_default_that_is_made_afresh_is_stored(host):
    class Ticket(pydantic.BaseModel):
        id: uuid.UUID = pydantic.Field(default_factory=uuid.uuid4)

    result = ask(host.open(Agent("chat", ScriptedModel(["{}"]), output_type=Ticket)), "Go")
    assert host.restart().result(result.execution_id).get(WAIT).output == result.output


@all_wires
def test_the_providers_schema_mode_is_used_beside_tools(host, wire):
    def today():
        return DAY

    server = host.serve([call("today"), '{"due": "2026-05-17"}'])
    ref = host.open(Agent("chat", server.model(wire), tools=[today], output_type=Typed))
    assert list(ref.stream("When?"))[-1].result.output == {"due": DAY}
    body = server.requests[0].json
    mode = {
        "chat": lambda: body["response_format"]["json_schema"],
        "responses": lambda: body["text"]["format"],
        "messages": lambda: body["output_config"]["format"],
    }[wire]()
    assert (mode["schema"]["required"], mode["schema"]["additionalProperties"]) == (["due"], False)


def test_invalid_output_goes_back_with_the_error(host):
    model = ScriptedModel(["Sure!", '{"dueDay": "2026-05-17", "cents": 0}', CASES[0][1]])
    assert ask(host.open(Agent("chat", model, output_type=Struct)), "Go").output == Struct(DAY, 5)
    assert "not JSON" in seen(model, 1)[-1]
    assert "$.cents" in seen(model, 2)[-1]


@all_wires
def test_corrections_are_bounded_and_a_retry_does_not_end_on_the_assistant(host, wire):
    server = host.serve(["{}", "", "{}", '{"dueDay": "2026-05-17"}'])
    ref = host.open(Agent("chat", server.model(wire), output_type=Model))
    with pytest.raises(OutputError, match="dueDay") as raised:
        ask(ref, "Go")
    assert len(server.requests) == 3
    assert host.restart().retry(raised.value.execution_id).get(WAIT).output == Model(dueDay=DAY)
    assert server.requests[-1].json["input" if wire == "responses" else "messages"][-1]["role"] == "user"
    host.open(Agent("chat", server.model(wire)))
    host.goes_on()


def test_an_output_that_no_longer_fits_says_so(host):
    result = ask(host.open(Agent("chat", ScriptedModel([CASES[2][1]]), output_type=Typed)), "Go")
    ref = host.open(Agent("chat", ScriptedModel([]), output_type=Struct))
    with pytest.raises(OutputError, match="today's output_type"):
        _ = ref.result(result.execution_id).get(WAIT).output


def test_a_type_that_json_cannot_describe_is_refused():
    with pytest.raises(DefinitionError, match="output_type of chat"):
        Agent("chat", ScriptedModel([]), output_type=Path.cwd().stat().__class__)


@pytest.mark.slow
def test_a_type_checker_infers_the_output(tmp_path):
    (tmp_path / "use.py").write_text(
        """
from dataclasses import dataclass
from typing import assert_type
from repertory import ActorSystem, Agent

@dataclass
class Ticket:
    id: int

typed, many = Agent("a", "m", output_type=Ticket), Agent("b", "m", output_type=list[Ticket])
plain = Agent("c", "m")

async def use(system: ActorSystem) -> None:
    assert_type(system.ref(typed, "x").ask("").get().output, Ticket)
    assert_type((await system.ref(many, "x").ask("")).output, list[Ticket])
    assert_type(system.ref(plain, "x").ask("").get().output, str)
"""
    )
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "use.py"]
    checked = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr
