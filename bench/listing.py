"""How long a store with many addresses takes to open, and to give the first page of each listing.

    python -m bench.listing [ADDRESSES] [--store FOLDER]

A few actors really run, and their records are then replicated under other addresses. Of every 1,000,
970 are idle after two turns, 20 wait for an approval, and 10 are workflows that wait with a timer.
None is running or blocked. A replica's facts still name the address that it was made from.
A million take about 5 GB. Each measurement is the first query of a new process.
Imports are not timed, and the page cache is warm.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from repertory import END, ActorSystem, Agent, Persistence, Workflow, tool
from repertory.codecs import layout
from repertory.codecs.addresses import shard_of
from repertory.replay import replay
from repertory.runtime.reader import Reader
from repertory.runtime.step import reindex
from repertory.runtime.stores import Batch, MemoryStore, open_store
from repertory.testing import FunctionModel, call

GROUP = 5_000
RUNS = 5


@tool(requires_approval=True)
def refund(order: str) -> str:
    return "refunded"


@dataclass
class Order:
    item: str = ""


support = Agent(
    "support",
    FunctionModel(
        lambda request: call("refund", order="7") if request.messages[-1].text == "refund" else "Noted."
    ),
    instructions="Be brief.",
    tools=[refund],
)
tracking = Workflow("tracking", Order)
tracking.wait_state("packed")
tracking.transition("packed", END, after=timedelta(days=365))

LISTINGS: dict[str, Callable[[Persistence], Any]] = {
    "all": lambda stored: stored.addresses(),
    "by prefix": lambda stored: stored.addresses("support/0"),
    "by kind": lambda stored: stored.addresses(kind="workflow"),
    "idle": lambda stored: stored.addresses(status="idle"),
    "running": lambda stored: stored.addresses(status="running"),
    "suspended": lambda stored: stored.addresses(status="suspended"),
    "waiting": lambda stored: stored.addresses(status="waiting"),
    "blocked": lambda stored: stored.addresses(status="blocked"),
    "pending calls": lambda stored: stored.pending(),
    "definitions": lambda stored: stored.definitions(),
}


def template(definition: Any, messages: list[Any]) -> Callable[[str], Batch]:
    """Run one actor, and return a function that gives its records another address."""
    store, source = MemoryStore(), f"{definition.name}/template"
    with ActorSystem(store, [definition]) as system:
        for message in messages:
            system.ref(source).ask(message).get()
    header, own = Reader(store).header(source), layout.own_prefix(source)
    records, blobs, streams = {}, {}, {}
    for batch in store.dump():
        records |= {key[len(own) :]: value for key, value in batch.records.items() if key.startswith(own)}
        blobs |= batch.blobs
        streams |= {name[len(own) :]: store.read(name) for name, _, _ in batch.appends}

    def replica(address: str) -> Batch:
        prefix = layout.own_prefix(address)
        indexed = reindex(address, shard_of(address), None, header)
        return Batch(
            appends=[(prefix + name, 0, items) for name, items in streams.items()],
            records=indexed | {prefix + name: value for name, value in records.items()},
            blobs=blobs,
            owner=prefix,
        )

    return replica


def build(folder: str, count: int) -> None:
    idle, suspended = template(support, ["hello", "thanks"]), template(support, ["hello", "refund"])
    waiting = template(tracking, [{"item": "tea"}])

    def actor(n: int) -> Batch:
        if n % 100 == 99:
            return waiting(f"tracking/{n:09}")
        return (suspended if n % 50 == 0 else idle)(f"support/{n:09}")

    ActorSystem(folder, []).start().close()
    with closing(open_store(folder)) as store:
        for start in range(0, count, GROUP):
            assert not any(store.commit([actor(n) for n in range(start, min(start + GROUP, count))]))
            print(f"\rbuilt {min(start + GROUP, count):,}", end="", file=sys.stderr)
    print(file=sys.stderr)


def check(folder: str) -> None:
    """The replicas are real: they replay, and they go on."""
    with ActorSystem(folder, [support, tracking]) as system, Persistence(folder) as stored:
        for address in ("support/000000000", "support/000000001", "tracking/000000099"):
            replay(stored, address)
        assert system.ref("support/000000001").ask("again").get().output == "Noted."
        assert system.ref("support/000000000").status().get().status == "suspended"


def measure(folder: str, name: str) -> tuple[float, int]:
    began = time.perf_counter()
    if name == "open the system":
        with ActorSystem(folder, [support, tracking]) as system:
            system.ref("support/000000001").status().get()  # so that resuming is timed too
            return time.perf_counter() - began, 1
    with Persistence(folder) as stored:
        rows = len(LISTINGS[name](stored))
        return time.perf_counter() - began, rows


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("addresses", type=int, nargs="?", default=1_000_000)
    parser.add_argument("--store", help="keep the store here; one that exists is measured as it is")
    parser.add_argument("--one", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        return print(json.dumps(measure(options.store, options.one)))
    if options.addresses < 100:
        parser.error("the mix needs at least 100 addresses")
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.store or os.path.join(scratch, "store")
        if not os.path.exists(folder):
            build(folder, options.addresses)
        check(folder)
        with closing(open_store(folder, readonly=True)) as store:
            count = sum(1 for _ in Reader(store).rows(layout.HEADERS))
        size = os.stat(os.path.join(folder, "data.mdb")).st_blocks * 512
        print(f"{count:,} addresses, {size / 1e6:,.0f} MB; {RUNS} runs each\n")
        print("| | Rows | Median ms | Worst ms |\n|---|---:|---:|---:|")
        for name in ("open the system", *LISTINGS):
            command = [sys.executable, "-m", "bench.listing", "--store", folder, "--one", name]
            runs = [json.loads(subprocess.check_output(command)) for _ in range(RUNS)]
            times = [seconds * 1000 for seconds, _ in runs]
            print(
                f"| {name} | {runs[0][1]} | {statistics.median(times):.1f} | {max(times):.1f} |", flush=True
            )


if __name__ == "__main__":
    main()
