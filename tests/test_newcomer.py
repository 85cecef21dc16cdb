"""The mistakes of a first hour: each works, or gets an error that says what to write."""

from __future__ import annotations

import asyncio
import functools
import runpy
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

import pydantic
import pytest
from click.testing import CliRunner

from repertory import END, ActorSystem, Agent, Filters, Workflow, connect, tool
from repertory.cli import main
from repertory.errors import CallFailedError, DefinitionError, InputError, KeyConflictError
from repertory.testing import FunctionModel, ScriptedModel, call, crash_everywhere

if TYPE_CHECKING:
    from decimal import Decimal

    from repertory import ToolContext

echo = Agent("echo", FunctionModel(lambda request: request.messages[-1].text))


@dataclass
class Note:
    text: str = ""
    author: str = ""


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


def caller_of(function, **arguments):
    """An agent that calls its one tool, and answers with the result."""

    def think(request):
        last = request.messages[-1]
        return last.text if last.role == "tool" else call("it", **arguments)

    return Agent("caller", FunctionModel(think), tools=[tool(function, name="it")])


def test_iterating_a_future_says_to_get_it(actor_system):
    with pytest.raises(TypeError, match=r"\.get\(\) or await"):
        list(actor_system([echo]).ref("echo/1").transcript())


def test_an_id_beside_an_address_is_refused_and_not_dropped(actor_system):
    with connect("http://127.0.0.1:9", token="unused") as connection:
        for host in (actor_system([echo]), connection):
            with pytest.raises(InputError, match="'echo/acme/alice'"):
                host.ref("echo/acme", "alice")
            assert host.ref(echo, "alice").address == "echo/alice"


def test_arguments_in_the_wrong_form_are_named():
    with pytest.raises(DefinitionError, match="the store comes first"):
        ActorSystem([echo], "./data")
    with pytest.raises(DefinitionError, match="must be a list"):
        Agent("one", echo.model, tools=caller_of)


def where(ctx: ToolContext, note: Note) -> Decimal:
    return f"{note.text} at {ctx.address}"


class Shop:
    def where(self, context: ToolContext, note: Note) -> Decimal:
        return where(context, note)

    __call__ = where


@pytest.mark.parametrize(
    "function", [where, Shop().where, Shop(), functools.partial(Shop.where, Shop()), functools.cache(where)]
)
def test_only_the_types_that_a_model_fills_are_needed_at_run_time(function):
    assert tool(function, name="it").parse('{"note": {"text": "hi"}}') == {"note": Note("hi")}


def test_a_context_imported_for_the_type_checker_is_passed(actor_system):
    system = actor_system([caller_of(Shop().where, note={"text": "hi"})])
    assert system.ref("caller/1").ask("go").get().output == "hi at caller/1"


def test_a_missing_type_names_its_parameter():
    def pay(amount: Decimal) -> None: ...

    with pytest.raises(DefinitionError, match=r"amount of pay has the type 'Decimal'.*TYPE_CHECKING"):
        tool(pay)


def test_an_action_needs_only_the_type_of_its_payload(actor_system):
    def keep(state: Decimal, note: Note, context: ToolContext) -> Decimal:
        return {"text": note.text, "author": context.address}

    flow = Workflow("flow", Note)
    flow.wait_state("open").transition("open", END, on="note", action=keep)
    ref = actor_system([flow]).ref("flow/1")
    ref.ask({}).get()
    assert ref.signal("note", {"text": "hi"}).get().output == Note("hi", "flow/1")


def test_decorating_a_method_says_to_bind_it():
    with pytest.raises(DefinitionError, match=r"tool\(instance.look"):

        class Catalogue:
            @tool(idempotent=True)
            def look(self, item: str) -> str: ...


def test_a_secret_is_refused_where_it_would_come_back_as_asterisks():
    def log_in(state, login: Login): ...

    with pytest.raises(DefinitionError, match="holds a secret"):
        Agent("one", echo.model, output_type=Login)
    with pytest.raises(DefinitionError, match="holds a secret"):
        Workflow("flow", Note, output=lambda note: None, output_type=list[Login])
    with pytest.raises(DefinitionError, match="holds a secret"):
        Workflow("flow", Note).wait_state("open").transition("open", END, on="login", action=log_in)


def test_a_tool_gets_a_secret_whole_and_returns_it_masked(actor_system):
    def check(login: Login):
        return [len(login.password.get_secret_value()), login]

    system = actor_system([caller_of(check, login={"password": "abc"})])
    assert system.ref("caller/1").ask("go").get().output == '[3,{"password":"**********"}]'


def test_a_tool_reads_an_ended_execution_of_its_own_address_but_not_its_own(actor_system):
    def recall(ctx: ToolContext, ended: bool):
        return ref.result(first.execution_id if ended else ctx.execution_id).get(timeout=30).output

    script = ["First.", call("recall", ended=True), "Second.", call("recall", ended=False)]
    ref = actor_system([Agent("one", ScriptedModel(script), tools=[recall])]).ref("one/1")
    first = ref.ask("a").get()
    ref.ask("b").get()
    assert [message.text for message in ref.transcript().get() if message.role == "tool"] == ["First."]
    with pytest.raises(CallFailedError, match="DeadlockError"):
        ref.ask("c").get()


def test_a_key_is_compared_on_the_filtered_fields(actor_system):
    stamps = iter("123")
    flow = Workflow("flow", Note, filtered=["text"])
    flow.state("only").transition("only", END)
    ref = actor_system([flow], filters=Filters(input=[lambda text: text + next(stamps)])).ref("flow/1")
    first = ref.ask({"text": "a", "author": "b"}, key="k").get()
    assert first.output == Note("a1", "b")
    with pytest.raises(KeyConflictError) as conflict:
        ref.ask({"text": "a", "author": "b"}, key="k").get()
    assert conflict.value.execution_id == first.execution_id


def test_the_command_line_points_the_way(tmp_path):
    said = CliRunner().invoke(main, ["cancel", "127.0.0.1:9", "echo/1"])
    assert (said.exit_code, "http://127.0.0.1:9" in said.output) == (2, True)

    flow = Workflow("flow", Note)
    flow.state("only").transition("only", END)
    with ActorSystem(tmp_path, [flow]) as system:
        system.ref("flow/1").ask({}).get()
    said = CliRunner().invoke(main, ["request", "--store", str(tmp_path), "flow/1"])
    assert (said.exit_code, "at its children" in said.output) == (4, True)


@pytest.mark.slow
def test_the_help_desk_pays_once_and_expires_wherever_it_crashes(tmp_path):
    example = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "help_desk.py"))
    ledger = tmp_path / "ledger.txt"

    async def scenario(sim):
        ledger.write_text("")
        await sim.open([example["ticket"]], deps=ledger)
        ref = sim.ref("ticket/1")
        waiting = await sim.finish(await ref.ask({"text": "Please refund order 7."}))
        assert waiting.state == "confirm"
        await asyncio.sleep(timedelta(days=4).total_seconds())
        closed = await sim.finish(await ref.result(waiting.execution_id))
        assert (closed.output.outcome, len(ledger.read_text().splitlines())) == ("expired", 1)

    crash_everywhere(scenario)
