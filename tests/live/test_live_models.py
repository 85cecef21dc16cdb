"""A real llama.cpp server with a 4,096-token window, named by REPERTORY_LOCAL_MODEL_URL."""

import os

import pytest

from repertory import ActorSystem, Agent, Anthropic, OpenAIChat, OpenAIResponses
from repertory.events import TextDelta

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


@pytest.fixture
def local():
    url = os.environ.get("REPERTORY_LOCAL_MODEL_URL", "").rstrip("/").removesuffix("/v1")
    if not url:
        required = os.environ.get("REPERTORY_REQUIRE_SERVICES") == "1"
        (pytest.fail if required else pytest.skip)("REPERTORY_LOCAL_MODEL_URL names no llama.cpp server")
    return lambda api: api("local", base_url=f"{url}/v1", api_key="", settings={"temperature": 0})


@pytest.mark.parametrize("streamed", [False, True], ids=["plain", "streamed"])
@pytest.mark.parametrize("api", [OpenAIChat, OpenAIResponses, Anthropic])
def test_a_tool_turn(tmp_path, local, api, streamed):
    refunded = []

    def refund(order: str) -> str:
        """Refund an order."""
        refunded.append(order)
        return "Refunded 42 dollars."

    agent = Agent("support", local(api), tools=[refund], max_output_tokens=48)
    with ActorSystem(tmp_path, [agent]) as system:
        ref, question = system.ref("support/one"), "Can you refund order A17?"
        events = list(ref.stream(question)) if streamed else []
        result = events[-1].result if streamed else ref.ask(question).get()
        assert refunded == ["A17"]
        assert "42" in result.output
        assert (result.usage.model_calls, result.usage.tool_calls) == (2, 1)
        assert result.usage.input_tokens > result.usage.output_tokens > 0
        if streamed:
            assert "".join(each.text for each in events if isinstance(each, TextDelta)).endswith(
                result.output
            )


def test_a_conversation_goes_on_past_a_window_that_nobody_gave(tmp_path, local):
    # One long message among short ones: the server must refuse it, but has little to read afterwards.
    texts = ["Hello.", "Hello!", "Here is a list: " + "apple pear plum " * 2000, "Noted."]
    history = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    agent = Agent("chat", local(OpenAIChat), max_output_tokens=8)
    with ActorSystem(tmp_path, [agent]) as system:
        system.ref("chat/one").create(history).get()
        assert system.ref("chat/one").ask("How are you?").get().output
    with ActorSystem(tmp_path, [agent]) as system:
        assert system.ref("chat/one").ask("And today?").get().output
        journal = system.ref("chat/one").journal().get()
    assert [entry.fact.window for entry in journal if entry.type == "window_learned"] == [4096]
