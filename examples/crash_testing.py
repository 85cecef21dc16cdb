"""Crash an agent at every point, and catch a tool that is wrongly marked idempotent."""

from repertory import Agent, ToolContext, tool
from repertory.testing import ScriptedModel, Violation, call, crash_everywhere


class Bank:
    def __init__(self):
        self.charges = {}

    def charge(self, cents, key=None):
        self.charges[key or len(self.charges)] = cents


@tool(name="charge", idempotent=True)
def careless(ctx: ToolContext, cents: int) -> str:
    ctx.deps.charge(cents)  # a second run is a second charge
    return "charged"


@tool(name="charge", idempotent=True)
def careful(ctx: ToolContext, cents: int) -> str:
    ctx.deps.charge(cents, key=ctx.idempotency_key)
    return "charged"


def checkout_with(charge):
    async def checkout(sim):
        bank, model = Bank(), ScriptedModel([call("charge", cents=1200), "Thank you."])
        await sim.open([Agent("shop", model, tools=[charge])], deps=bank)
        result = await sim.ref("shop/alice").ask("Buy the lamp")
        assert result.output == "Thank you."
        assert sum(bank.charges.values()) == 1200, f"the bank charged {list(bank.charges.values())}"

    return checkout


try:
    crash_everywhere(checkout_with(careless))
except Violation as violation:
    print(violation)
else:
    raise SystemExit("the double charge was not caught")

report = crash_everywhere(checkout_with(careful))
print(f"\nWith the idempotency key, all {report.schedules} schedules pass.")
