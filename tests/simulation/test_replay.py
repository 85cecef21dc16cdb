"""Replay of a real store, whole and with one record changed."""

import pytest
from msgspec.structs import replace

from repertory import ActorSystem, Agent, Limits, Persistence, errors, tool
from repertory.codecs import facts, layout
from repertory.codecs.addresses import shard_of
from repertory.codecs.context import CONVERSATION, Item, Manifest
from repertory.codecs.envelope import seal
from repertory.codecs.messages import Message, Text
from repertory.runtime.reader import Reader
from repertory.runtime.stores import Batch, MemoryStore
from repertory.testing import FunctionModel, call, replay

ADDRESS = "support/alice"


@tool(requires_approval=True)
def refund(order: str):
    return "refunded"


def model(request):
    return "Done." if request.messages[-1].role == "tool" else call("refund", order="7")


def converse(store):
    """One whole turn, and one that waits for approval."""
    agent = Agent("support", FunctionModel(model), tools=[refund])
    with ActorSystem(store, [agent], limits=Limits(snapshot_every=1)) as system:
        ref = system.ref(ADDRESS)
        first = ref.approve(ref.ask("Refund 7").get().pending[0].call_id).get()
        ref.ask("Again").get()
    return first


@pytest.fixture(scope="module")
def original():
    store = MemoryStore()
    return store, converse(store)


@pytest.fixture
def store(original):
    copy = MemoryStore()
    copy.commit(list(original[0].dump()))
    return copy


def rewrite(store, stream, change):
    """Replace the first record of a stream for which `change` returns another. Returns its position."""
    key, reader = layout.stream_key(ADDRESS, stream), Reader(store)
    items = store.read(key)
    for position, item in enumerate(items):
        if (new := change(reader.open(item, "a record"))) is not None:
            items[position] = new if isinstance(new, bytes) else seal(new, {})
            store.commit([Batch(erase=[key]), Batch(appends=[(key, 0, items)])])
            return position
    raise AssertionError("no record was changed")


def put(store, key, record):
    store.commit([Batch(records={key: record and seal(record, {})})])


def complaint(store):
    with pytest.raises(errors.CorruptError) as raised:
        replay(store, ADDRESS)
    return str(raised.value)


def test_a_folder_replays_with_no_definitions(tmp_path):
    converse(tmp_path)
    replayed = replay(tmp_path, ADDRESS)
    with Persistence(tmp_path) as persistence:
        assert replay(persistence, ADDRESS) == replayed
        assert (replayed.kind, replayed.facts, replayed.requests) == ("agent", persistence.head(ADDRESS), 3)
    assert replayed.state.current.standing.status == "suspended"
    with pytest.raises(errors.NotFoundError):
        replay(tmp_path, "support/nobody")


def test_it_replays_beside_an_owner_at_work(actor_system, tmp_path):
    ref = actor_system(
        [Agent("echo", FunctionModel(lambda request: "hi"))], limits=Limits(snapshot_every=1)
    ).ref("echo/a")
    ref.ask("first").get()
    last = [ref.ask(f"message {number}") for number in range(40)][-1]
    while not last.done():
        replay(tmp_path / "repertory", "echo/a")
    assert replay(tmp_path / "repertory", "echo/a").requests == 41


def test_a_damaged_fact(store):
    position = rewrite(store, "journal", lambda fact: b"rubbish" * 9 if type(fact) is facts.Ended else None)
    assert f"journal record {position} of {ADDRESS}" in complaint(store)


def test_a_fact_that_cannot_follow(store):
    position = rewrite(
        store, "journal", lambda fact: facts.Started("?") if type(fact) is facts.Started else None
    )
    assert complaint(store).startswith(
        f"journal record {position} of {ADDRESS} differs: Started cannot follow"
    )


def test_a_changed_message(store):
    rewrite(store, CONVERSATION, lambda item: Item((Message("user", (Text("Refund 8"),)),)))
    assert complaint(store).startswith(f"conversation record 0 of {ADDRESS} differs")


def test_a_message_that_no_fact_made(store):
    key = layout.stream_key(ADDRESS, CONVERSATION)
    store.commit([Batch(appends=[(key, store.head(key), store.read(key, 0, 1))])])
    assert "no fact put it there" in complaint(store)


def test_a_request_that_is_rebuilt_otherwise(store):
    position = rewrite(
        store, "journal", lambda fact: replace(fact, stream=True) if type(fact) is Manifest else None
    )
    assert complaint(store).startswith(f"journal record {position} of {ADDRESS} differs: the request")


def test_a_snapshot_with_a_wrong_field(store):
    key = layout.own_key(ADDRESS, layout.SNAPSHOT)
    snapshot = Reader(store).record(key, "the snapshot")
    snapshot.state["turn"]["corrections"] = 9
    put(store, key, snapshot)
    assert "state.turn.corrections is 9 where the journal gives 0" in complaint(store)


@pytest.mark.parametrize("pointer", [None, layout.Pointer(1), layout.Pointer(9999)])
def test_a_wrong_pointer(store, original, pointer):
    put(store, layout.own_key(ADDRESS, original[1].execution_id), pointer)
    assert complaint(store).startswith(f"index record {original[1].execution_id} of")


def test_a_wrong_header(store):
    put(store, layout.header_key(ADDRESS), replace(Reader(store).header(ADDRESS), status="idle"))
    assert "it says idle, and the journal suspended" in complaint(store)


def test_a_missing_index_entry(store):
    put(store, layout.index_keys(ADDRESS, shard_of(ADDRESS), Reader(store).header(ADDRESS))[0], None)
    assert complaint(store).startswith("index entry")
