"""`Dispatch`: many inputs, each given to a fresh child, side by side."""

from datetime import timedelta
from typing import Any, Literal

import msgspec

from repertory.actors.definition import Definition, gather
from repertory.actors.patterns.answers import Answer, members
from repertory.actors.workflow.asks import Ask
from repertory.actors.workflow.definition import Workflow
from repertory.codecs.errors import InputError
from repertory.codecs.messages import File, Text
from repertory.codecs.workflow import END


class _Job(msgspec.Struct, omit_defaults=True):
    to: str
    data: Any = None  # an input that is neither text nor files, such as a workflow's fields
    parts: list[File | None] = []  # of a list of texts and files; each None stands for the next text

    def ask(self, texts: list[str]) -> Ask:
        left = iter(texts)
        if self.parts:
            return Ask(self.to, [each or next(left) for each in self.parts], filtered=True)
        return Ask(self.to, next(left, self.data), filtered=bool(texts))


class _State(msgspec.Struct):
    jobs: list[_Job]
    texts: list[list[str]]  # of each job; apart, so that filters see these and nothing else
    answers: list[Answer] = []


class Dispatch(Workflow[list[Answer]]):
    """With one agent it is asked a list of inputs; with a list of agents, a list of (agent, input) pairs."""

    def __init__(
        self,
        name: str,
        agents: Definition[Any] | list[Definition[Any]],
        *,
        max_concurrency: int = 64,
        on_error: Literal["raise", "keep"] = "raise",
        timeout: float | timedelta | None = None,
    ) -> None:
        """`timeout` is for each child."""
        self._only = agents if isinstance(agents, Definition) else None
        listed = members([agents] if isinstance(agents, Definition) else agents, f"the agents of {name}")
        self._agents, self._answerers = {each.name: each for each in listed}, gather(listed)
        super().__init__(
            name,
            _State,
            input=self._jobs,
            filtered=["texts"],
            output=lambda state: state.answers,
            output_type=list[Answer],
        )
        self.ask_state(
            "dispatch",
            lambda state: list(map(_Job.ask, state.jobs, state.texts)),
            uses=listed,
            join=lambda state, replies: {"answers": [Answer.of(reply) for reply in replies]},
            max_concurrency=max_concurrency,
            on_error=on_error,
            timeout=timeout,
        )
        self.transition("dispatch", END)

    def output(self, data: Any) -> list[Answer]:
        return [answer.typed(self._answerers) for answer in super().output(data)]

    def _jobs(self, message: Any) -> dict[str, Any]:
        """Every input is checked before any is started."""
        if not isinstance(message, list | tuple):
            wanted = "inputs" if self._only else "(agent, input) pairs"
            raise InputError(f"{self.name} takes a list of {wanted}, not {message!r:.80}")
        jobs, texts = [], []
        for position, each in enumerate(message):
            try:
                agent, given = (self._only, each) if self._only else self._pair(each)
                parts = agent.submit(given).parts
            except InputError as error:
                raise type(error)(f"input {position}: {error}") from None
            own = (
                [given] if isinstance(given, str) else [part.text for part in parts if isinstance(part, Text)]
            )
            files = [part if isinstance(part, File) else None for part in parts]
            jobs.append(_Job(agent.name, None if own or files else given, files))
            texts.append(own)
        return {"jobs": jobs, "texts": texts}

    def _pair(self, pair: Any) -> tuple[Definition[Any], Any]:
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise InputError(f"{pair!r:.80} is not an (agent, input) pair")
        name = str(getattr(pair[0], "name", pair[0]))
        if name not in self._agents:
            raise InputError(f"{self.name} has no agent {name!r:.80}; it has: {', '.join(self._agents)}")
        return self._agents[name], pair[1]
