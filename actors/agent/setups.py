"""All of a request but its messages: made, measured and encoded once."""

from collections.abc import Mapping
from typing import Any

from repertory.actors.agent import budget
from repertory.actors.agent.definition import Agent
from repertory.actors.models import Model
from repertory.codecs.envelope import seal
from repertory.codecs.errors import DefinitionError
from repertory.codecs.messages import Setup, ToolSpec
from repertory.codecs.values import canonical_json, digest, plain
from repertory.codecs.wire import wire_named
from repertory.codecs.wire.base import Frame
from repertory.codecs.wire.rendering import RESERVED_SETTINGS

_KEPT = 64


class SealedSetup:
    def __init__(self, setup: Setup, estimate: budget.Estimate) -> None:
        self.setup = setup
        self.blobs: dict[str, bytes] = {}
        sealed = seal(setup, self.blobs)
        self.digest = digest(sealed)
        self.blobs[self.digest] = sealed
        self.tokens = budget.setup_tokens(setup, estimate)
        self._frames: dict[bool, Frame] = {}

    def frame(self, stream: bool) -> Frame:
        if stream not in self._frames:
            self._frames[stream] = wire_named(self.setup.wire).frame(self.setup, stream)
        return self._frames[stream]


class Setups:
    """For one agent and one of its models."""

    def __init__(self, agent: Agent[Any], model: Model) -> None:
        self._agent, self._model = agent, model
        self.settings = checked_settings({**model.settings, **agent.settings})
        self._made: dict[Any, SealedSetup] = {}

    def get(
        self,
        instructions: str,
        tools: tuple[ToolSpec, ...],
        settings: dict[str, Any] | None,
        typed: bool = True,
    ) -> SealedSetup:
        # A setup keeps its tools alive, so their ids cannot be reused while it is here.
        key = (instructions, *map(id, tools), typed, settings is not None and canonical_json(settings))
        sealed = self._made.get(key)
        if sealed is None:
            agent, model = self._agent, self._model
            setup = Setup(
                model.wire,
                model.provider,
                model.name,
                instructions if instructions.strip() else "",  # providers refuse blank content
                tools,
                agent.typed_output.schema if typed and agent.typed_output else None,
                agent.max_output_tokens,
                self.settings if settings is None else settings,
                dict(model.options),
            )
            if len(self._made) >= _KEPT:
                self._made = {}
            sealed = self._made[key] = SealedSetup(setup, agent.estimate)
        return sealed


def checked_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    if reserved := RESERVED_SETTINGS & settings.keys():
        raise DefinitionError(f"{min(reserved)!r} is not a setting: Repertory writes that field of a request")
    checked: dict[str, Any] = plain(settings, "the model's settings")
    return checked
