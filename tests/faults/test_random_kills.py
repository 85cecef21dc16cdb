import asyncio

import pytest

from tests.faults import kills


@pytest.mark.parametrize("count", [10, pytest.param(100, marks=pytest.mark.slow)])
def test_kills_under_load_break_no_promise(count):
    counts = kills.campaign(count, seed=count)
    assert {name: counts[name] for name in kills.FAULTS if counts[name]} == {}
    assert counts["kills"] == count <= counts["messages"]


def test_the_kills_catch_a_tool_wrongly_marked_idempotent():
    assert any(kills.campaign(4, seed, lying=True)["repeated effects"] for seed in range(50))


def test_the_audit_catches_a_message_that_the_store_lacks(rig):
    rig.ledger = kills.ReportingLedger(rig.ledger.path)
    rig.ledger.write("acknowledged desk/0 forgotten")
    asyncio.run(kills.host(rig, kills.desk(rig, lying=False)))
    counts = kills.audit(rig)
    assert (counts["lost messages"], counts["missing effects"]) == (1, len(kills.TOOLS))
