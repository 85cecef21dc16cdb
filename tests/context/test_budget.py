"""The window, the estimate, and overflows."""

import pytest
from feature_kit import WAIT, all_wires, ask, seen, turns

from repertory import Agent, tool
from repertory.context import estimate_tokens
from repertory.errors import BudgetError, CallbackError, ContextLengthError
from repertory.testing import FunctionModel, ScriptedModel, call
from repertory.testing.strict_server import Status


def last_manifest(ref):
    return ref.model_calls().get(WAIT)[-1].manifest


def test_what_is_required_must_fit_and_the_next_message_is_answered(host):
    def flood():
        return "x" * 8000

    model = ScriptedModel([call("flood"), "ok"])
    ref = host.open(Agent("chat", model, tools=[flood], context_window=1000))
    for message in ("y" * 8000, "Flood"):
        with pytest.raises(BudgetError, match="context window leaves"):
            ask(ref, message)
    assert ask(ref, "Hello").output == "ok"
    assert seen(model) == ["Flood", "Hello"]


def test_instructions_and_tool_schemas_count(host):
    wordy = tool(lambda: None, name="wordy", description="word " * 1000)
    for parts in ({"instructions": "word " * 1000}, {"tools": [wordy]}):
        with pytest.raises(BudgetError):
            ask(host.open(Agent("chat", ScriptedModel([]), context_window=1000, **parts)), "Hello")


@all_wires
def test_the_output_limit_is_forwarded_and_reserved(host, wire):
    server = host.serve(["ok"])
    ref = host.open(Agent("chat", server.model(wire), context_window=1000, max_output_tokens=300))
    ask(ref, "Hello")
    assert server.requests[0].json["max_output_tokens" if wire == "responses" else "max_tokens"] == 300
    assert last_manifest(ref).budget == 700


def test_nothing_is_reserved_where_output_does_not_count(host):
    model = ScriptedModel(["ok"])
    model.counts_output = False
    ref = host.open(Agent("chat", model, context_window=1000, max_output_tokens=300))
    ask(ref, "Hello")
    assert last_manifest(ref).budget == 1000


@pytest.mark.parametrize(
    ("name", "budget"), [("gpt-4o", 128_000 - 4096), ("openai/gpt-4o", 128_000 - 4096), ("homemade", None)]
)
def test_the_table_gives_the_window_of_a_known_model(host, name, budget):
    ref = host.open(Agent("chat", host.serve(["ok"]).model(name=name)))
    ask(ref, "word " * 4000)
    assert last_manifest(ref).budget == budget


def test_cjk_text_counts_about_a_token_a_character():
    assert estimate_tokens("a" * 400) == 100
    assert all(300 <= estimate_tokens(letter * 400) <= 600 for letter in "漢あ한😀")


def test_the_estimate_is_replaceable_and_corrected_by_usage(host):
    model = FunctionModel(lambda request: "ok")  # it reports a token for four bytes
    ref = host.open(Agent("chat", model, context_window=5000, estimate=lambda text: len(text) / 8))
    ref.create(turns(100, 800)).get(WAIT)
    assert ask(ref, "now").usage.input_tokens > 7000
    ref = host.restart()
    assert 3000 < ask(ref, "again").usage.input_tokens <= 5000
    assert all(each.exact for each in ref.model_calls().get(WAIT))


def test_an_estimate_that_raises_fails_only_the_execution(host):
    with pytest.raises(CallbackError, match="ZeroDivisionError"):
        ask(host.open(Agent("chat", ScriptedModel([]), estimate=lambda text: 1 / 0)), "now")


def limited(tokens, telling):
    def answer(request):
        used = len(request.body) // 4
        if used <= tokens:
            return "ok"
        if telling:
            return ContextLengthError("too long", window=tokens, tokens=used)
        return Status(400, {"error": {"code": "context_length_exceeded", "message": "too long"}})

    return answer


@all_wires
@pytest.mark.parametrize(("telling", "window"), [(True, None), (False, None), (False, 100_000)])
def test_after_an_overflow_the_plan_shrinks_and_the_window_is_remembered(host, wire, telling, window):
    server = host.serve(limited(2000, telling))
    ref = host.open(Agent("chat", server.model(wire), context_window=window))
    ref.create(turns(100)).get(WAIT)
    assert ask(ref, "now").output == "ok"
    tried = len(server.requests)
    assert 2 <= tried <= (2 if telling else 6)
    assert b"u99 " in server.requests[-1].body
    ref = host.restart()
    for _ in range(3):
        assert ask(ref, "again").output == "ok"
    assert len(server.requests) - tried <= (3 if telling else 4)  # a guessed window may still be too large
    host.goes_on()


@pytest.mark.parametrize("telling", [True, False])
def test_one_message_too_long_for_an_unknown_model_does_not_jam_the_conversation(host, telling):
    server = host.serve(limited(2000, telling))
    ref = host.open(Agent("chat", server.model()))
    ask(ref, "My name is Ada")
    with pytest.raises(ContextLengthError):
        ask(ref, "x" * 100_000)
    assert ask(ref, "Who am I?").output == "ok"
    assert b"Ada" in server.requests[-1].body
    host.goes_on()
