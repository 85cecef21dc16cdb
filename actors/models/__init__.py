"""Models: the protocol, and the hosted APIs that speak our wire formats."""

from repertory.actors.models.base import Model, ModelRequest
from repertory.actors.models.vendors import Anthropic, OpenAIChat, OpenAIResponses, model_from

__all__ = ["Anthropic", "Model", "ModelRequest", "OpenAIChat", "OpenAIResponses", "model_from"]
