"""Over random histories, budgets and policies, every request is valid, in budget, and can be rebuilt."""

import random

import pytest
from feature_kit import WAIT, ask, exchange

from repertory import Agent
from repertory.context import Compaction, Plan
from repertory.errors import BudgetError, ExecutionLimitError
from repertory.testing import ScriptedModel, call
from repertory.testing.strict_server import reasoning


def text(chance):
    return chance.choice(["word ", "漢字", '"\\\n', " "]) * chance.choice([0, 1, 5, 20, 60, 60, 700])


def history(chance):
    for _ in range(chance.randrange(40)):
        if chance.random() < 0.3:
            yield from exchange(*[text(chance) for _ in range(chance.randint(1, 3))])
        else:
            yield {"role": chance.choice(["user", "assistant"]), "content": text(chance)}


class Whimsical:
    """Any subset that fits, in any order."""

    def __init__(self, seed):
        self.chance = random.Random(seed)

    def plan(self, request):
        chosen, optional = request.required, [each for each in request.candidates if not each.required]
        room = request.room - sum(each.tokens for each in chosen)
        for each in self.chance.sample(optional, self.chance.randint(0, len(optional))):
            if each.tokens <= room:
                room -= each.tokens
                chosen.append(each)
        return Plan(chosen, self.chance.choice([None, None, []]))


def random_agent(chance, server, window):
    def look():
        return text(chance)

    def hook(ctx, llm):
        llm.settings["temperature"] = chance.random()
        for _ in range(chance.randrange(3)):
            llm.add(text(chance), priority=chance.randrange(3))

    return Agent(
        "chat",
        server.model(chance.choice(["chat", "responses", "messages"])),
        instructions=text(chance)[:200],
        tools=[look],
        context_window=window,
        context_policy=chance.choice([None, None, Compaction(), Whimsical(chance.random())]),
        before_llm_input=chance.choice([[], [hook]]),
    )


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(n, marks=pytest.mark.slow) for n in range(8, 60))]
)
def test_every_request(host, seed):
    chance = random.Random(seed)
    window = chance.choice([150, 400, 1000, 3000, 20_000])

    def answer(request):
        calls = [call("look", chance.choice(["{}", "", '{"a":'])) for _ in range(chance.choice([0, 0, 1, 3]))]
        return [*[reasoning("Hm.")][: chance.randrange(2)], f"So {text(chance)}", *calls]

    server = host.serve(answer)
    ref = host.open(random_agent(chance, server, window))
    ref.create(list(history(chance)), [text(chance) for _ in range(chance.randrange(6))]).get(WAIT)
    for _ in range(8):
        if chance.random() < 0.25:
            ref = host.open(random_agent(chance, server, window))
        if chance.random() < 0.15:
            chance.choice([ref.clear_knowledge, ref.clear_transcript])()
        if chance.random() < 0.15:
            ref.add_knowledge(text(chance))
        try:
            assert ask(ref, text(chance)).status == "completed"
        except (BudgetError, ExecutionLimitError):
            continue

    calls = host.open(Agent("chat", ScriptedModel([]), instructions="Changed.")).model_calls().get(WAIT)
    assert calls
    assert [each.request for each in calls] == [request.body for request in server.requests]
    for manifest in (each.manifest for each in calls):
        # Reported usage shrinks the budget, but only the window itself refuses what is required.
        assert manifest.tokens <= manifest.budget or manifest.tokens == manifest.required_tokens <= window
