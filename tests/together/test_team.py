import asyncio
from dataclasses import dataclass

import pytest
from together_kit import WAIT, agent, coordinator, paying, plan, texts

from repertory import ActorSystem, Agent, errors
from repertory.events import FieldsUpdated
from repertory.patterns import Task, Team, TeamPlan
from repertory.testing.strict_server import StrictServer


def remembering(name="worker", **options):
    """Answers with every task that it has been given."""

    def answer(messages):
        tasks = [message.text for message in messages if message.role == "user"]
        return errors.AuthError("no key") if tasks[-1] == "bad" else "+".join(tasks)

    return agent(name, answer, **options)


def run(folder, team):
    with ActorSystem(folder, [team]) as system:
        return system.ref("team/a").ask("the request").get(WAIT).output


def test_workers_keep_their_history_over_rounds_but_not_over_runs(tmp_path):
    lead = coordinator(plan("a", "b"), plan("c"))
    team = Team("team", lead, [remembering(description="Does anything.")])
    for _ in range(2):
        result = run(tmp_path, team)
        assert [(each.number, each.output) for each in result.outcomes] == [
            (1, "a"),
            (2, "a+b"),
            (3, "a+b+c"),
        ]
    assert (result.rounds, result.answer) == (2, "Task 3 (worker): c\nResult: a+b+c")
    assert "- worker: Does anything." in texts(lead)[0] and texts(lead)[0].endswith("the request")


def test_a_free_worker_takes_the_next_task_while_another_is_still_busy(tmp_path):
    last_done = asyncio.Event()

    async def answer(messages):
        task = messages[-1].text
        if task == "slow":
            await last_done.wait()
        elif task == "c":
            last_done.set()
        return task

    result = run(tmp_path, Team("team", coordinator(plan("slow", "a", "b", "c")), [agent("w", answer)] * 2))
    assert [(each.output, each.worker) for each in result.outcomes] == [
        ("slow", "w"),
        ("a", "w#2"),
        ("b", "w#2"),
        ("c", "w#2"),
    ]


def test_a_task_can_name_its_worker_whose_output_keeps_its_type(tmp_path):
    @dataclass
    class Price:
        cents: int

    pricer = agent("pricer", lambda messages: '{"cents": 5}', output_type=Price)
    lead = coordinator(plan(("a", "pricer"), ("b", "pricer"), ("c", "worker")))
    result = run(tmp_path, Team("team", lead, [remembering(), pricer]))
    assert [each.output for each in result.outcomes] == [Price(5), Price(5), "c"]
    assert 'Result: {"cents":5}' in result.answer


@pytest.mark.parametrize(
    ("bad", "complaint"),
    [
        (plan(("x", "nobody")), "no worker 'nobody'; the workers are: worker"),
        (plan("x", "y", "z"), "only 2 more"),
        (plan(), "either tasks or an answer"),
        (plan("x", answer="both"), "either tasks or an answer"),
        ("not JSON", "is invalid"),
    ],
)
def test_a_bad_plan_goes_back_to_the_coordinator(tmp_path, bad, complaint):
    lead = coordinator(bad, plan("a"))
    result = run(tmp_path, Team("team", lead, [remembering()], max_tasks=2))
    assert complaint in texts(lead)[2] and [each.output for each in result.outcomes] == ["a"]


def test_rounds_are_bounded_and_the_coordinator_is_warned(tmp_path):
    lead = coordinator(*[plan("more")] * 9)
    with pytest.raises(errors.ExecutionLimitError, match="max_rounds=2"):
        run(tmp_path, Team("team", lead, [remembering()], max_rounds=2))
    assert len(lead.model.requests) == 3 and texts(lead)[-1].endswith("Give the final answer.")


@pytest.mark.slow
def test_one_worker_can_take_all_of_max_tasks(tmp_path):
    team = Team("team", coordinator(plan(*"x" * 120)), [agent("w", lambda messages: "ok")], max_tasks=120)
    assert len(run(tmp_path, team).outcomes) == 120


def test_a_failed_task_can_be_skipped(tmp_path):
    result = run(tmp_path, Team("team", coordinator(plan("bad", "b")), [remembering()], on_error="skip"))
    assert isinstance(result.outcomes[0].error, errors.AuthError) and result.outcomes[1].error is None
    assert "It failed: no key" in result.answer


def test_a_failed_task_raises_and_a_retry_goes_on_from_it(tmp_path):
    replies = iter(["A", errors.AuthError("no key"), "B", "C"])
    worker = agent("worker", lambda messages: next(replies))
    team = Team("team", coordinator(plan("a", "b", "c")), [worker])
    with pytest.raises(errors.AuthError) as caught:
        run(tmp_path, team)
    with ActorSystem(tmp_path, [team]) as system:
        result = system.ref("team/a").retry(caught.value.execution_id).get().output
    assert [each.output for each in result.outcomes] == list("ABC") and texts(worker) == list("aAbBc")


def test_scheduling_and_aggregation_are_replaceable(tmp_path):
    def newest_first_on_one_worker(worker, waiting):
        return waiting[-1] if worker == "worker#2" else None

    team = Team(
        "team",
        coordinator(plan("a", "b", "c")),
        [remembering()] * 2,
        schedule=newest_first_on_one_worker,
        aggregate=lambda outcomes: " ".join(each.output for each in outcomes),
    )
    assert run(tmp_path, team).answer == "c+b+a c+b c"


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"schedule": lambda worker, waiting: None}, "none takes task 1"),
        ({"schedule": lambda worker, waiting: Task("invented")}, "one of the waiting tasks"),
        ({"schedule": lambda worker, waiting: 1 / 0}, "ZeroDivisionError"),
        ({"aggregate": lambda outcomes: outcomes}, "returned list, not text"),
    ],
)
def test_a_faulty_callback_fails_the_run_with_its_cause(tmp_path, options, complaint):
    with pytest.raises(errors.CallbackError, match=complaint):
        run(tmp_path, Team("team", coordinator(plan("a")), [remembering()], **options))


def test_progress_streams(tmp_path):
    with ActorSystem(tmp_path, [Team("team", coordinator(plan("a", "b")), [remembering()])]) as system:
        changes = [e.change for e in system.ref("team/a").stream("go") if isinstance(e, FieldsUpdated)]
    assert [each["description"] for each in changes[0].appended["tasks"]] == ["a", "b"]
    assert [c.merged["assigned"] for c in changes[1:3]] == [{"1": "worker"}, {"2": "worker"}]
    assert [each["output"] for c in changes for each in c.appended.get("outcomes", ())] == ["a", "a+b"]


def test_tasks_assignments_and_outcomes_survive_restarts(tmp_path):
    paid = []
    with StrictServer([plan("a", "b", "c"), plan(answer="all paid")]) as server:
        lead = Agent("lead", model=server.model(), output_type=TeamPlan)
        team = Team("team", lead, [paying("payer", paid)] * 2)
        with ActorSystem(tmp_path, [team]) as system:
            result = system.ref("team/a").ask("pay").get()
        for what in "bca":
            [call_id] = [each.call_id for each in result.pending if each.arguments == {"what": what}]
            with ActorSystem(tmp_path, [team]) as system:
                result = system.ref("team/a").approve(call_id).get()
    assert [(each.worker, each.output) for each in result.output.outcomes] == [
        ("payer", "paid a"),
        ("payer#2", "paid b"),
        ("payer#2", "paid c"),
    ]
    assert (paid, result.output.answer, server.faults) == (list("bca"), "all paid", [])


@pytest.mark.parametrize(
    "options",
    [
        {"coordinator": remembering("lead")},
        {"workers": []},
        {"on_error": "keep"},
        {"max_rounds": 0},
        {"schedule": 1},
    ],
)
def test_a_bad_team_is_refused(options):
    with pytest.raises(errors.DefinitionError):
        Team("team", **{"coordinator": coordinator(), "workers": [remembering()], **options})
