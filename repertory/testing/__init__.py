"""The test kit."""

from repertory.actors.models.scripted import FunctionModel, ScriptedModel, call

__all__ = ["FunctionModel", "ScriptedModel", "call"]
