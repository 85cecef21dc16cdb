"""The three APIs, and the strings that name them."""

import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

from repertory.actors.models.base import Model
from repertory.actors.models.remote import RemoteModel
from repertory.codecs.errors import DefinitionError


class _OpenAI(RemoteModel):
    vendor_url = "https://api.openai.com/v1"
    key_variable = "OPENAI_API_KEY"
    url_variable = "OPENAI_BASE_URL"


class OpenAIChat(_OpenAI):
    """Chat Completions: OpenAI, and any compatible server by its `base_url`."""

    wire = "chat"
    path = "/chat/completions"

    @cached_property
    def options(self) -> Mapping[str, Any]:  # type: ignore[override]
        # OpenAI's reasoning models refuse `max_tokens`; several other servers know nothing else.
        hosted = (self._url.hostname or "").endswith(("api.openai.com", ".azure.com"))
        if hosted or self.name.startswith(("gpt-5", "o1", "o3", "o4")):
            return {"max_tokens_field": "max_completion_tokens"}
        return {}


class OpenAIResponses(_OpenAI):
    """The Responses API, with nothing stored at the provider."""

    wire = "responses"
    path = "/responses"


class Anthropic(RemoteModel):
    """Anthropic's Messages API. `cache=False` leaves out the prompt cache markers."""

    wire = "messages"
    path = "/v1/messages"
    vendor_url = "https://api.anthropic.com"
    key_variable = "ANTHROPIC_API_KEY"
    url_variable = "ANTHROPIC_BASE_URL"

    def __init__(self, name: str, *, cache: bool = True, **options: Any) -> None:
        super().__init__(name, **options)
        self.options = {} if cache else {"cache": False}

    def key_headers(self, key: str) -> dict[str, str]:
        # Anthropic's SDK now sends the key as a bearer token; compatible servers expect `x-api-key`.
        return (
            {"anthropic-version": "2023-06-01"}
            | super().key_headers(key)
            | ({"x-api-key": key} if key else {})
        )


class Ollama(OpenAIChat):
    """Has its own variables, so that OpenAI's key never goes to it."""

    key_variable = "OLLAMA_API_KEY"
    url_variable = "OLLAMA_HOST"

    def default_url(self) -> str:
        url = os.environ.get(self.url_variable, "").strip().rstrip("/").removesuffix("/v1")
        if "://" not in url:
            parts = urlsplit(f"http://{url}")
            host = parts.netloc if parts.hostname else f"127.0.0.1{parts.netloc}"
            has_port = ":" in host.rpartition("]")[2]
            url = f"http://{host}{'' if has_port else ':11434'}{parts.path}"
        return f"{url}/v1"


_PREFIXES: dict[str, type[RemoteModel]] = {
    "openai": OpenAIChat,
    "openai-responses": OpenAIResponses,
    "anthropic": Anthropic,
    "ollama": Ollama,
}


def model_from(model: str | Model) -> Model:
    if isinstance(model, Model):
        return model
    if not isinstance(model, str):
        raise DefinitionError(f"a model is a string or a Model, not {type(model).__name__}")
    prefix, _, name = model.partition(":")
    if prefix not in _PREFIXES or not name.strip():
        choices = ", ".join(f"'{prefix}:<name>'" for prefix in _PREFIXES)
        raise DefinitionError(f"{model!r} does not name a model; write one of {choices}")
    return _PREFIXES[prefix](name.strip())
