"""Time each case at its usual size and at ten times that. Exits with 1 if a cost outgrows its job."""

import argparse
import asyncio
import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import ExitStack

from bench.harness import service
from bench.wide.capacity import TARGETS
from bench.wide.cases import ALL, BROAD, CASES, Case
from bench.wide.rig import Rig

SCALE = 10
MOST_GROWTH = 2.0  # of the CPU for each unit; a quadratic cost tends to SCALE
TRIES = 3


def cost(case: Case, size: int, via: str, model: str, postgres: str) -> tuple[float, float]:
    """Microseconds of CPU and of the clock for each unit, on an empty store."""
    with ExitStack() as stack:
        store = stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-"))
        if via == "sqlite":
            store = f"sqlite:///{store}/store.db"
        elif via == "postgres":
            store = stack.enter_context(service("bench.database", postgres, python=sys.executable))
        rig = Rig(via, store, model)
        asyncio.run(case.run(rig, size))  # type: ignore[arg-type]
    units = size * case.repeats
    return 1e6 * rig.cpu / units, 1e6 * rig.wall / units


def row(name: str, via: str, model: str, options: argparse.Namespace) -> bool:
    case = CASES[name]
    size = max(case.usual // SCALE, 1) if options.quick else case.usual
    given = (via, model, options.postgres)
    usual, large = min(cost(case, size, *given) for _ in range(2)), cost(case, SCALE * size, *given)
    for _ in range(TRIES - 1):  # noise only ever adds
        if large[0] > MOST_GROWTH * usual[0]:
            large = min(large, cost(case, SCALE * size, *given))
    growth = large[0] / usual[0]
    figures = " | ".join(f"{each:,.2f}" for each in (usual[0], large[0], large[1], growth))
    print(f"| {name} | {via} | {size:,} | {case.unit} | {figures}{' GROWS' * (growth > MOST_GROWTH)} |")
    return growth <= MOST_GROWTH


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench.wide", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CASE", help=", ".join([*CASES, *TARGETS]))
    parser.add_argument("--via", nargs="+", choices=["async", *ALL, "all"], help="interfaces, wires, stores")
    parser.add_argument("--postgres", default="", metavar="URL", help="a server on which to make databases")
    parser.add_argument("--quick", action="store_true", help="a tenth of the sizes: does everything run?")
    options = parser.parse_args()
    if unknown := set(options.names) - CASES.keys() - TARGETS.keys():
        parser.error(f"there is no case {min(unknown)!r}")
    if "postgres" in (options.via or ()) and not options.postgres:
        parser.error("--via postgres needs --postgres")
    return options


def rows(options: argparse.Namespace) -> Iterator[tuple[str, str]]:
    for name in [each for each in options.names or CASES if each in CASES]:
        wanted = options.via or ["all" if name in BROAD else "async"]
        for via in ("async", *CASES[name].vias):
            if (via in wanted or "all" in wanted) and (via != "postgres" or options.postgres):
                yield name, via


def main() -> None:
    options = arguments()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    # First, since a child process inherits its parent's peak of memory.
    targets = [name for name in TARGETS if name in (options.names or TARGETS)]
    failed = [name for name in targets if not TARGETS[name](options.quick)]
    if chosen := list(rows(options)):
        print("\n| Case | Via | Usual size | Unit | CPU µs | CPU µs at 10x | Clock µs at 10x | Growth |")
        print("|---|---|---:|---|---:|---:|---:|---:|")
        with service("bench.wide.rig", python=sys.executable) as model:
            for name, via in chosen:
                try:
                    passed = row(name, via, model, options)
                except Exception:
                    traceback.print_exc(-3)
                    passed = False
                failed += [] if passed else [f"{name} ({via})"]
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
