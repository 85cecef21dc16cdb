"""Whatever was said before and whatever the model answers, the next message is answered."""

import contextlib

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from repertory import Agent, errors, tool
from repertory.context import Compaction
from repertory.testing import FunctionModel, simulate
from repertory.testing.strategies import conversations, model_replies, texts


@tool(requires_approval=True)
def refund(order: str, cents: int = 0):
    return {"order": order}


def search(words: list[str], near: float | None = None):
    return " ".join(words)


class Wired(FunctionModel):
    def __init__(self, wire, function):
        super().__init__(function)
        self.wire = wire


def survives(wire, history, messages, replies, window, seed):
    async def scenario(sim):
        script = list(replies)
        model = Wired(wire, lambda request: script.pop(0) if script else "fine")
        policy = Compaction() if seed % 3 == 0 else None
        await sim.open(
            [Agent("a", model, tools=[refund, search], context_window=window, context_policy=policy)]
        )
        ref = sim.ref("a/1")
        await ref.create(history)
        for message in messages:
            with contextlib.suppress(
                errors.ModelError, errors.OutputError, errors.BudgetError, errors.ExecutionLimitError
            ):
                await sim.finish(await ref.ask(message))
        script.clear()
        await sim.crash()
        assert (await sim.finish(await ref.ask("and now?"))).output == "fine"
        await sim.ref("a/2").create(await ref.export())

    simulate(scenario, seed=seed)


def check(examples):
    generated = given(
        st.sampled_from(["chat", "responses", "messages"]),
        conversations(max_turns=2),
        st.lists(texts(), min_size=1, max_size=3),
        st.lists(model_replies([refund, search]), max_size=6),
        st.sampled_from([None, 500, 2000]),
        st.integers(0, 999),
    )(survives)
    quiet = {
        "derandomize": True,
        "deadline": None,
        "database": None,
        "suppress_health_check": list(HealthCheck),
    }
    settings(max_examples=examples, **quiet)(generated)()


def test_no_reply_leaves_a_conversation_that_a_provider_would_refuse():
    check(20)


@pytest.mark.slow
def test_nor_do_many_more():
    check(300)
