"""A lone actor's commit may be made on the loop. The simulator has its own writer, so it is tested here."""

import math
import threading

import pytest

from repertory import ActorSystem, Agent, errors
from repertory.runtime import world
from repertory.runtime.stores import LmdbStore
from repertory.testing import FunctionModel


class WatchedStore(LmdbStore):
    def __init__(self, path):
        super().__init__(path)
        self.threads, self.fault = [], None

    def commit(self, batches, staged=None):
        self.threads.append(threading.current_thread().name)
        fault, self.fault = self.fault, None
        conflicts = None if fault == "fails" else super().commit(batches, staged)
        if fault:
            raise errors.StoreError("the disk failed")
        return conflicts


@pytest.fixture
def quick(tmp_path, monkeypatch):
    monkeypatch.setattr(world, "_QUICK_COMMIT", math.inf)
    store = WatchedStore(tmp_path)
    with ActorSystem(store, [Agent("clerk", FunctionModel(lambda _: "ok"))]) as system:
        ref = system.ref("clerk/1")
        for _ in range(3):
            ref.ask("warm").get(60)
        assert store.threads[-1] == "repertory"
        store.threads.clear()
        yield ref, store


def test_a_slow_commit_sends_the_next_back_to_the_writer(quick, monkeypatch):
    ref, store = quick
    monkeypatch.setattr(world, "_QUICK_COMMIT", 0)
    ref.ask("hi").get(60)
    assert store.threads == ["repertory", "repertory-commit"]


def test_a_large_commit_is_left_to_the_writer(quick):
    ref, store = quick
    ref.ask("x" * 100_000).get(60)
    assert store.threads[0] == "repertory-commit"


def test_a_commit_that_fails_on_the_loop_is_not_acknowledged(quick):
    ref, store = quick
    store.fault = "fails"
    with pytest.raises(errors.StoreError):
        ref.tell("lost").get(60)
    assert store.threads[0] == "repertory"
    assert ref.ask("next").get(60).output == "ok"
    assert "lost" not in [message.text for message in ref.transcript().get(60)]


def test_one_that_lands_but_reports_failure_is_handled_once(quick):
    ref, store = quick
    store.fault = "lands"
    assert ref.ask("once").get(60).output == "ok"
    assert store.threads[0] == "repertory"
    assert [message.text for message in ref.transcript().get(60)].count("once") == 1
