"""Fields, actions, transitions, failures and definitions."""

import threading
import uuid
from dataclasses import dataclass, field
from datetime import date, timedelta
from pathlib import Path

import msgspec
import pydantic
import pytest
from workflow_kit import WAIT, Gates, Notes, agent, completed, notes, one_step, says, until

from repertory import END, ActorSystem, Persistence, ToolError, Workflow, errors
from repertory.events import FieldsUpdated, Finished, StateEntered
from repertory.workflow import Action, Edge, Node


def run(folder, flow, fields=None):
    with ActorSystem(folder, [flow]) as system:
        return system.ref(flow, "1").ask(fields or {}).get(WAIT).output


def counter(**options):
    flow = notes(**options).state("add", lambda state: {"count": state.count - 1, "log": ["x" * 100]})
    return flow.transition("add", "add", guard=lambda state: state.count > 0).transition("add", END)


@dataclass
class AsDataclass:
    due_on: date
    items: list[int] = field(default_factory=list)
    scores: dict[str, int] = field(default_factory=dict)


class AsStruct(msgspec.Struct, rename="camel", frozen=True, forbid_unknown_fields=True):
    due_on: date
    items: list[int] = []
    scores: dict[str, int] = {}


class AsModel(pydantic.BaseModel, validate_by_name=True):
    due_on: date = pydantic.Field(alias="dueOn")
    items: list[int] = []
    scores: dict[str, int] = {}


@pytest.mark.parametrize("kind", [AsDataclass, AsStruct, AsModel])
def test_fields_merge_by_replace_append_and_merge(tmp_path, kind):
    async def second(state):
        return {"items": [2], "scores": {"a": 3, "c": 4}, "due_on": state.due_on + timedelta(1)}

    flow = Workflow("flow", kind, append=["items"], merge=["scores"])
    flow.state("first", lambda: {"items": [1], "scores": {"a": 1, "b": 2}}).state("second", second)
    flow.transition("first", "second").transition("second", END)
    expected = kind(due_on=date(2030, 1, 2), items=[0, 1, 2], scores={"a": 3, "b": 2, "c": 4})
    assert run(tmp_path, flow, {"due_on": "2030-01-01", "items": [0]}) == expected
    assert run(tmp_path, flow, kind(due_on=date(2030, 1, 1), items=[0])) == expected


def test_pydantic_values_come_back_as_they_were(tmp_path):
    class Upload(pydantic.BaseModel):
        path: Path = Path("a/b")
        data: bytes = b""
        text: str = ""

    flow = (
        Workflow("flow", Upload).state("a", lambda: {"data": b"abc", "text": "\0\ud800"}).transition("a", END)
    )
    assert run(tmp_path, flow) == Upload(data=b"abc", text="\0\ufffd")


def test_an_appended_field_can_be_replaced(tmp_path):
    assert run(tmp_path, one_step(lambda: {"log=": ["new"]}), {"log": ["old"]}).log == ["new"]


def test_changing_the_state_in_place_changes_nothing(tmp_path):
    def meddle(state):
        state.log.append("meddled")

    flow = notes().state("a", meddle).state("b", lambda state: {"count": len(state.log)})
    flow.transition("a", END, guard=meddle).transition("a", "b", guard=lambda state: not state.log)
    assert run(tmp_path, flow.transition("b", END)) == Notes(0, [])


def test_a_default_is_computed_once(tmp_path):
    @dataclass
    class Ticket:
        id: uuid.UUID = field(default_factory=uuid.uuid4)

    seen = []
    flow = Workflow("flow", Ticket).wait_state("wait", lambda state: seen.append(state.id))
    with ActorSystem(tmp_path, [flow.transition("wait", END, on="go")]) as system:
        system.ref("flow/1").ask({}, key="k").get(WAIT)
    with ActorSystem(tmp_path, [flow]) as system:
        assert system.ref("flow/1").ask({}, key="k").get(WAIT).status == "waiting"
        assert [system.ref("flow/1").signal("go").get(WAIT).output.id] == seen


@pytest.mark.parametrize(
    ("returned", "said"),
    [
        ({"cuont": 1}, "no field 'cuont'"),
        ({"count": "many"}, r"\$.count"),
        ({"log": "text"}, "must be a list"),
        ({"count": float("nan")}, "JSON cannot carry"),
        ({"count": threading.Lock()}, "not JSON data"),
        (Notes(), "dict of updates"),
    ],
)
def test_an_update_that_does_not_fit_fails_the_run(tmp_path, returned, said):
    with pytest.raises(errors.CallFailedError, match=said):
        run(tmp_path, one_step(lambda: returned))


def test_bad_input_is_refused_and_stores_nothing(tmp_path):
    with ActorSystem(tmp_path, [one_step(None)]) as system:
        ref = system.ref("flow/1")
        for message, said in [({"cuont": 1}, "no field"), ({"count": []}, "count"), ("text", "takes a dict")]:
            with pytest.raises(errors.InputError, match=said):
                ref.ask(message)
        with pytest.raises(errors.RefusedError, match="is a workflow"):
            ref.add_knowledge("a fact").get(WAIT)
        assert ref.journal().get(WAIT) == []


def test_the_first_passing_guard_wins_and_actions_run_in_order(tmp_path):
    flow = notes().state("a", says("enter a"), exit=says("exit a"))
    flow.state("b", says("enter b"), exit=Action(says("exit b"), idempotent=True)).state("c", says("c"))
    flow.transition("a", "c", guard=lambda state: False, action=says("never"))
    flow.transition("a", "b", guard=lambda state: state.log == ["enter a"], action=says("a to b"))
    flow.transition("a", "c").transition("b", END).transition("c", END)
    assert run(tmp_path, flow).log == ["enter a", "exit a", "a to b", "enter b", "exit b"]


def test_an_action_gets_the_context(tmp_path):
    flow = one_step(lambda ctx, state: {"log": [ctx.deps, ctx.context, ctx.address]})
    with ActorSystem(tmp_path, [flow], deps="deps") as system:
        assert system.ref("flow/1").ask({}, context="mine").get(WAIT).output.log == ["deps", "mine", "flow/1"]


def test_input_and_output_can_be_other_than_the_state(tmp_path):
    flow = counter(input=lambda n: {"count": n}, output=lambda s: date(2030, 1, len(s.log)), output_type=date)
    assert run(tmp_path, flow, 3) == date(2030, 1, 3)


def test_max_steps_stops_a_runaway_loop_and_retry_allows_as_many_again(tmp_path):
    with ActorSystem(tmp_path, [counter(max_steps=5)]) as system:
        assert len(system.ref("flow/1").ask({"count": 5}).get(WAIT).output.log) == 5
        with pytest.raises(errors.ExecutionLimitError, match="max_steps=5") as raised:
            system.ref("flow/2").ask({"count": 6}).get(WAIT)
        assert len(system.ref("flow/2").retry(raised.value.execution_id).get(WAIT).output.log) == 6


def test_a_loop_of_timers_that_never_rests_is_stopped_too(tmp_path):
    with pytest.raises(errors.ExecutionLimitError):
        run(tmp_path, notes().wait_state("spin").transition("spin", "spin", after=0))


def test_a_state_that_no_guard_lets_out_or_whose_guard_raises_fails_the_run(tmp_path):
    with pytest.raises(errors.NoTransitionError, match="'a'"):
        run(tmp_path, notes().state("a").transition("a", END, guard=lambda: False))
    with pytest.raises(errors.CallbackError, match="guard of a -> END raised ZeroDivisionError"):
        run(tmp_path, notes().state("a").transition("a", END, guard=lambda: 1 / 0))


def test_retries_keep_the_idempotency_key_and_a_later_visit_has_another(tmp_path):
    keys = []

    def flaky(ctx, state):
        keys.append(ctx.idempotency_key)
        if len(keys) % 3:
            raise OSError("down")
        return {"count": state.count + 1}

    flow = notes().state("a", flaky, retries=2, backoff=0.001)
    flow.transition("a", "a", guard=lambda state: state.count < 2).transition("a", END)
    assert run(tmp_path, flow).count == 2
    assert keys == [keys[0]] * 3 + [keys[3]] * 3
    assert keys[0] != keys[3]


def test_a_long_backoff_shows_as_retrying(tmp_path):
    with ActorSystem(tmp_path, [one_step(lambda: 1 / 0, retries=1, backoff=3600)]) as system:
        result = system.ref("flow/1").ask({}).get(WAIT)
    assert (result.status, result.state) == ("retrying", "only")
    assert "ZeroDivisionError" in result.reason


def test_a_transition_on_failure_sees_the_error(tmp_path):
    def decline():
        raise ToolError("card declined")

    flow = notes().state("pay", decline, exit=says("exit")).state("sorry", says("sorry"))
    flow.transition("pay", END).transition("sorry", END)
    flow.transition("pay", END, on_failure=True, guard=lambda state, error: "fraud" in str(error))
    flow.transition("pay", "sorry", on_failure=True, action=lambda state, error: {"log": [str(error)]})
    assert run(tmp_path, flow).log == ["exit", "pay failed: card declined", "sorry"]


@pytest.mark.parametrize("where", ["entry", "exit", "transition"])
def test_retry_goes_on_from_the_action_that_failed(tmp_path, where):
    calls, broken = [], [True]

    def action(name):
        def act(ctx):
            calls.append((name, ctx.idempotency_key))
            if name == where and broken:
                raise OSError("down")
            return {"log": [name]}

        return act

    flow = notes().state("first", action("first")).state("a", action("entry"), exit=action("exit"))
    flow.transition("first", "a").transition("a", END, action=action("transition"))
    with ActorSystem(tmp_path, [flow]) as system, pytest.raises(errors.CallFailedError) as raised:
        system.ref("flow/1").ask({}).get(WAIT)
    broken.clear()
    with ActorSystem(tmp_path, [flow]) as system:
        output = system.ref("flow/1").retry(raised.value.execution_id).get(WAIT).output
    assert output.log == ["first", "entry", "exit", "transition"]
    assert [name for name, _ in calls].count(where) == 2
    assert (len(calls), len(set(calls))) == (5, 4)


def test_a_retry_after_a_timeout_waits_for_the_earlier_attempt(tmp_path):
    release, happened = threading.Event(), []

    def slow():
        happened.append("start")
        release.wait(WAIT)
        happened.append("end")

    flow = one_step(slow, idempotent=True, timeout=0.05, retries=100, backoff=0)
    with ActorSystem(tmp_path, [flow]) as system:
        ref = system.ref("flow/1")
        asked = ref.ask({})
        until(lambda: happened and any(e.type == "workflow_backed_off" for e in ref.journal().get(WAIT)))
        ref.status().get(WAIT)
        release.set()
        assert asked.get(WAIT).status == "completed"
    assert happened[:4] == ["start", "end", "start", "end"]


def test_a_timeout_of_an_action_that_may_not_repeat_needs_resolving(tmp_path):
    gates = Gates()

    async def hang():
        await gates.through("hang")

    with ActorSystem(tmp_path, [one_step(hang, timeout=0.01, retries=3)]) as system:
        ref = system.ref("flow/1")
        (pending,) = ref.ask({}).get(WAIT).pending
        assert (pending.tool, pending.needs) == ("only", "resolution")
        with pytest.raises(errors.InputError, match="count"):
            ref.resolve(pending.call_id, "succeeded", {"count": "many"}).get(WAIT)
        assert ref.resolve(pending.call_id, "succeeded", {"count": 7}).get(WAIT).output.count == 7
    assert gates.entered == ["hang"]


def test_cancel_stops_an_action_and_the_next_run_starts_afresh(tmp_path):
    gates = Gates()

    async def act(state):
        return {"log": [await gates.through(str(state.count))]}

    with ActorSystem(tmp_path, [one_step(act)]) as system:
        ref = system.ref("flow/1")
        first, second = ref.ask({"count": 1}), ref.tell({"count": 2}).get(WAIT)
        until(lambda: gates.entered)
        assert ref.cancel().get(WAIT)
        with pytest.raises(errors.CancelledError):
            first.get(WAIT)
        gates.open("2")
        assert completed(ref, second).output == Notes(2, ["2"])
    assert gates.cancelled == ["1"]


def test_streams_history_and_graph(tmp_path):
    flow = notes().state("a", says("a")).wait_state("b").transition("a", "b")
    flow.transition("b", END, on="go", action=says("went")).transition("b", END, after=timedelta(days=3))
    with ActorSystem(tmp_path, [flow]) as system:
        ref = system.ref("flow/1")
        events = list(ref.stream({"count": 1}))
        ref.signal("go").get(WAIT)
        history = ref.history().get(WAIT)
        assert ref.history(after=history[0].position, limit=1).get(WAIT) == history[1:2]
    assert [e.state for e in events if isinstance(e, StateEntered)] == ["a", "b"]
    assert [e.change.appended for e in events if isinstance(e, FieldsUpdated)] == [{"log": ["a"]}]
    assert isinstance(events[-1], Finished)
    assert (events[-1].result.state, events[-1].result.fields) == ("b", {"count": 1, "log": ["a"]})
    assert [(v.source, v.trigger, v.state) for v in history] == [
        ("", "", "a"),
        ("a", "", "b"),
        ("b", "on go", END),
    ]
    assert [change.appended for change in history[1].changes] == [{"log": ["went"]}]
    with Persistence(tmp_path) as stored:
        graph = stored.graph("flow/1")
    assert graph == flow.graph()
    assert graph.nodes == (Node("a", "action"), Node("b", "wait"))
    assert graph.edges == (Edge("a", "b"), Edge("b", END, "go"), Edge("b", END, "after 3 days"))


def test_names_stay_text_in_a_diagram():
    flow = notes().wait_state("state").transition("state", END, on='x"; <b>')
    assert flow.mermaid(current="state").split("\n    ") == [
        "stateDiagram-v2",
        'state "state (waits)" as s0',
        "[*] --> s0",
        "s0 --> [*]: x#34;#59; #60;b#62;",
        "classDef current fill:#fde68a,color:#000",
        "class s0 current",
    ]


def test_a_step_is_one_commit_and_stores_only_its_change(tmp_path):
    with ActorSystem(tmp_path, [counter(max_steps=200)]) as system:
        sizes = []
        for steps in (100, 200):
            system.ref(f"flow/{steps}").ask({"count": steps}).get(WAIT)
            journal = system.ref(f"flow/{steps}").journal().get(WAIT)
            assert len({entry.at for entry in journal}) <= steps + 1  # the facts of a commit share its time
            sizes.append(len(msgspec.json.encode(journal)))
    assert sizes[1] < 2.1 * sizes[0]


async def slow_guard(state):
    return True


@pytest.mark.parametrize(
    ("build", "said"),
    [
        (lambda: notes(), "has no state"),
        (lambda: notes().state("a"), "no way out"),
        (lambda: notes().wait_state("a"), "no way out"),
        (lambda: notes().state("a").transition("a", "b"), "no state 'b'"),
        (lambda: one_step(None).transition(END, "only"), "no state 'END'"),
        (lambda: notes().state("a").state("a"), "already has"),
        (lambda: notes().state(END), "already has"),
        (lambda: one_step(None).transition("only", "only"), "never taken"),
        (lambda: one_step(None).transition("only", END, on="go"), "must be a wait_state"),
        (lambda: notes().wait_state("a").transition("a", END, on="go").transition("a", END), "never wait"),
        (lambda: notes().transition("a", END, on="go", after=1), "only one of"),
        (lambda: notes().transition("a", END, guard=slow_guard), "plain, quick"),
        (lambda: notes(early=["paid"]).state("a").transition("a", END), "no transition takes"),
        (lambda: one_step(lambda state, other: None), "takes 'other'"),
        (lambda: one_step(says("x"), retry=1), "no option 'retry'"),
        (lambda: one_step(says("x"), retries=-1), "0 or more"),
        (lambda: one_step(None, retries=1), "no action"),
        (lambda: one_step(agent("helper", str)), "ask_state"),
        (lambda: Workflow("flow", pydantic.create_model("Login", key=pydantic.SecretStr)), "holds a secret"),
        (lambda: Workflow("flow", dict), "dataclass, Struct or Pydantic"),
        (lambda: Workflow("flow", Notes, append=["logs"]), "no field 'logs'"),
        (lambda: Workflow("flow", Notes, append=["count"]), "not a list"),
        (lambda: Workflow("flow", Notes, merge=["log"]), "not a dict"),
    ],
)
def test_a_workflow_that_cannot_run_is_refused_before_a_store_is_opened(tmp_path, build, said):
    with pytest.raises(errors.DefinitionError, match=said):
        ActorSystem(tmp_path, [build()])


def test_a_workflow_in_use_cannot_change(tmp_path):
    flow = one_step(None)
    ActorSystem(tmp_path, [flow])
    with pytest.raises(errors.DefinitionError, match="no longer change"):
        flow.state("another")
