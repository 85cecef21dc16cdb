"""`Team`: a coordinator hands out rounds of tasks to a pool of workers, and then answers."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from itertools import islice
from typing import Any, Literal

import msgspec

from repertory.actors.agent.definition import Agent
from repertory.actors.definition import Definition, gather
from repertory.actors.patterns.answers import Answer, as_text, members, request_field
from repertory.actors.workflow.asks import Ask, Reply
from repertory.actors.workflow.definition import Workflow
from repertory.actors.workflow.fields import Fields
from repertory.actors.workflow.functions import check_count
from repertory.codecs.envelope import builtins_of
from repertory.codecs.errors import CallbackError, DefinitionError, ExecutionLimitError
from repertory.codecs.workflow import END

_BRIEF = """You coordinate a team. Its workers are:
{roster}

Reply either with `tasks` or with the final `answer`. Tasks run side by side, and you are then told how \
they ended. A worker does not see the request, so put all that it needs in the task's `description`. \
Set a task's `worker` to a name above, or leave it empty if any will do. \
You have {rounds} rounds and {tasks} tasks in all.

The request:
{request}"""


class Task(msgspec.Struct, frozen=True):
    """One piece of work, for the named worker or for any."""

    description: str
    worker: str | None = None


class TeamPlan(msgspec.Struct, frozen=True):
    """Either more tasks for the workers, or the final answer."""

    tasks: list[Task] = []
    answer: str | None = None

    def __post_init__(self) -> None:
        if bool(self.tasks) == bool(self.answer):
            raise ValueError("give either tasks or an answer")


class TaskOutcome(Answer, frozen=True, kw_only=True):
    number: int
    """Counts the run's tasks from 1."""
    description: str
    worker: str
    """The agent's name, with `#2` and so on if the pool lists it again."""


class TeamResult(msgspec.Struct, frozen=True):
    answer: str
    outcomes: list[TaskOutcome]
    rounds: int


class _State(msgspec.Struct):
    request: str
    tasks: list[dict[str, Any]] = []
    assigned: dict[str, str] = {}  # task number: worker
    oldest: int = 1  # every task before this one is assigned
    busy: list[str] = []
    outcomes: list[dict[str, Any]] = []  # as they came
    reported: int = 0  # how many of them the coordinator has been told of
    rounds: int = 0
    complaint: str = ""  # why the last plan was refused
    answer: str = ""


class _Fields(Fields):
    """What grows with each task is lent as it is stored. A copy at every reply would cost their square."""

    def load(self, fields: dict[str, Any]) -> Any:
        lent = {name: fields[name] for name in ("tasks", "assigned", "outcomes") if name in fields}
        rest = {name: value for name, value in fields.items() if name not in lent}
        return msgspec.structs.replace(super().load(rest), **lent)


Schedule = Callable[[str, Sequence[Task]], Task | None]


def oldest_first(worker: str, waiting: Sequence[Task]) -> Task:
    return waiting[0]


def report(outcomes: Sequence[TaskOutcome]) -> str:
    return "\n\n".join(
        f"Task {each.number} ({each.worker}): {each.description}\n"
        + (f"It failed: {each.error}" if each.error else f"Result: {as_text(each.output)}")
        for each in outcomes
    )


class Team(Workflow[TeamResult]):
    def __init__(
        self,
        name: str,
        coordinator: Agent[TeamPlan],
        workers: Iterable[Definition[Any]],
        *,
        schedule: Schedule = oldest_first,
        aggregate: Callable[[Sequence[TaskOutcome]], str] = report,
        on_error: Literal["raise", "skip"] = "raise",
        max_rounds: int = 5,
        max_tasks: int = 100,
        timeout: float | timedelta | None = None,
    ) -> None:
        """`schedule` picks, among the tasks that an idle worker may take, its next one or none.

        `aggregate` writes what the coordinator is told of a round. `timeout` is for each task.
        """
        if getattr(coordinator, "output_type", None) is not TeamPlan:
            raise DefinitionError(f"the coordinator of {name} must be an Agent with output_type=TeamPlan")
        if on_error not in ("raise", "skip"):
            raise DefinitionError(f"on_error is 'raise' or 'skip', not {on_error!r:.80}")
        if not callable(schedule) or not callable(aggregate):
            raise DefinitionError(f"schedule and aggregate of {name} must be functions")
        listed = members(workers, f"the workers of {name}")
        self._coordinator, self._pool, self._answerers = coordinator, _pool(listed), gather(listed)
        self._schedule, self._aggregate = schedule, aggregate
        self._max_rounds = check_count(max_rounds, f"max_rounds of {name}")
        self._max_tasks = check_count(max_tasks, f"max_tasks of {name}")
        super().__init__(
            name,
            _State,
            input=request_field,
            filtered=["request"],
            output=lambda state: TeamResult(state.answer, _loaded(state.outcomes), state.rounds),
            output_type=TeamResult,
            max_steps=max_tasks + 2 * max_rounds + 1,
        )
        self.fields = _Fields(_State, append=["tasks", "outcomes"], merge=["assigned"])
        self.ask_state("plan", self._brief, uses=[coordinator], join=self._take_plan)
        self.ask_state(
            "work",
            lambda state: self._assign(state, []),
            uses=listed,
            on_reply=self._take_outcome,
            max_concurrency=len(listed),
            on_error="keep" if on_error == "skip" else "raise",
            timeout=timeout,
        )
        self.transition("plan", END, guard=lambda state: bool(state.answer))
        self.transition("plan", "plan", guard=lambda state: bool(state.complaint))
        self.transition("plan", "work")
        self.transition("work", "plan")

    def output(self, data: Any) -> TeamResult:
        result = super().output(data)
        return TeamResult(result.answer, self._typed(result.outcomes), result.rounds)

    def _typed(self, outcomes: Sequence[TaskOutcome]) -> list[TaskOutcome]:
        return [each.typed(self._answerers) for each in outcomes]

    # The coordinator

    def _brief(self, state: _State) -> Ask:
        if not state.rounds:
            about = {each.name: getattr(each, "description", "") for each in self._pool.values()}
            roster = "\n".join(f"- {name}: {text}" if text else f"- {name}" for name, text in about.items())
            limits = {"rounds": self._max_rounds, "tasks": self._max_tasks}
            message = _BRIEF.format(roster=roster, request=state.request, **limits)
        else:
            news = _loaded(state.outcomes[state.reported :])
            message = state.complaint or self._aggregate(self._typed(news))
        if not isinstance(message, str):
            raise CallbackError(f"aggregate of {self.name} returned {type(message).__name__}, not text")
        if state.rounds >= self._max_rounds:
            message += "\n\nNo rounds are left. Give the final answer."
        return Ask(self._coordinator, message, member="the coordinator", filtered=not state.rounds)

    def _take_plan(self, state: _State, reply: Reply) -> dict[str, Any]:
        plan: TeamPlan = reply.output
        if plan.answer:
            return {"answer": plan.answer}
        if state.rounds >= self._max_rounds:
            raise ExecutionLimitError(f"the team reached max_rounds={self._max_rounds:,} without an answer")
        fault = self._fault_in(plan, self._max_tasks - len(state.tasks))
        return {
            "tasks": [] if fault else plan.tasks,
            "complaint": fault and f"None of those tasks was started: {fault}.",
            "rounds": state.rounds + 1,
            "reported": len(state.outcomes),
        }

    def _fault_in(self, plan: TeamPlan, tasks_left: int) -> str:
        known = {each.name for each in self._pool.values()}
        if unknown := {task.worker for task in plan.tasks if task.worker} - known:
            return f"there is no worker {min(unknown)!r}; the workers are: {', '.join(sorted(known))}"
        return f"only {tasks_left:,} more may be given" if len(plan.tasks) > tasks_left else ""

    # The workers

    def _take_outcome(self, state: _State, reply: Reply) -> list[Any]:
        description = state.tasks[reply.tag - 1]["description"]
        outcome = TaskOutcome.of(reply, number=reply.tag, description=description, worker=reply.member)
        return self._assign(state, [outcome])

    def _assign(self, state: _State, news: list[TaskOutcome]) -> list[Any]:
        """The updates and the asks that give each idle worker a task."""
        busy = [worker for worker in state.busy if all(worker != each.worker for each in news)]
        given: dict[str, str] = {}
        asks = []
        for worker, agent in self._pool.items():
            if worker not in busy and (number := self._pick(worker, agent.name, _waiting(state, given))):
                asks.append(Ask(agent, state.tasks[number - 1]["description"], member=worker, tag=number))
                given[str(number)] = worker
        busy += given.values()
        oldest = next((number for number, _ in _waiting(state, given)), len(state.tasks) + 1)
        if oldest <= len(state.tasks) and not busy:
            raise CallbackError(f"every worker of {self.name} is idle, and none takes task {oldest}")
        return [{"outcomes": news, "assigned": given, "busy": busy, "oldest": oldest}, *asks]

    def _pick(self, worker: str, name: str, waiting: Iterable[tuple[int, dict[str, Any]]]) -> int | None:
        fit = ((number, Task(**task)) for number, task in waiting if (task["worker"] or name) == name)
        fitting = dict(islice(fit, 1 if self._schedule is oldest_first else None))
        chosen = self._schedule(worker, list(fitting.values())) if fitting else None
        number = next((number for number, task in fitting.items() if task is chosen), None)
        if number is None and chosen is not None:
            raise CallbackError(f"schedule of {self.name} must return one of the waiting tasks, or None")
        return number


def _pool(workers: Iterable[Definition[Any]]) -> dict[str, Definition[Any]]:
    pool, seen = {}, Counter[str]()
    for each in workers:
        seen[each.name] += 1
        pool[each.name if seen[each.name] == 1 else f"{each.name}#{seen[each.name]}"] = each
    return pool


def _waiting(state: _State, given: dict[str, str]) -> Iterator[tuple[int, dict[str, Any]]]:
    for number in range(state.oldest, len(state.tasks) + 1):
        if str(number) not in state.assigned and str(number) not in given:
            yield number, state.tasks[number - 1]


def _loaded(stored: list[dict[str, Any]]) -> list[TaskOutcome]:
    """Copies, in the order of their tasks."""
    outcomes = msgspec.convert(builtins_of(stored), list[TaskOutcome])
    return sorted(outcomes, key=lambda each: each.number)
