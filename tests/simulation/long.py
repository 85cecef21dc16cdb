"""The long profile: `python tests/simulation/long.py 100000`.

It shares the schedules among every `scenario_*` in the `scenarios_*.py` beside it. A costly scenario
takes a smaller share by setting `weight`, which is otherwise 1.
"""

import argparse
import gc
import importlib
import os
import sys
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

from repertory.testing import Report, Violation, simulate

CHUNK = 100


@cache
def scenarios():
    found = {}
    for path in sorted(Path(__file__).parent.glob("scenarios_*.py")):
        for name, value in vars(importlib.import_module(path.stem)).items():
            if name.startswith("scenario_"):
                found[f"{path.stem.removeprefix('scenarios_')}.{name.removeprefix('scenario_')}"] = value
    return found


def shares(total, names):
    weights = {name: getattr(scenarios()[name], "weight", 1) for name in names}
    counts = {name: int(total * weight / sum(weights.values())) for name, weight in weights.items()}
    counts[max(weights, key=weights.get)] += total - sum(counts.values())
    return counts


def run(name, seeds):
    report, failures, began = Report(), [], time.process_time()
    gc.collect()
    gc.freeze()  # or each collection walks every module again
    for seed in seeds:
        try:
            report.add(simulate(scenarios()[name], seed=seed))
        except Violation as violation:
            failures.append((seed, str(violation)))
    return name, report, failures, time.process_time() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("schedules", type=int)
    parser.add_argument("--only", default="", help="scenarios whose name holds this")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    options = parser.parse_args()
    names = [name for name in scenarios() if options.only in name]
    if not names:
        parser.error(f"no scenario matches; there are: {', '.join(scenarios())}")
    jobs = []
    for name, count in shares(options.schedules, names).items():
        seeds = range(options.first_seed, options.first_seed + count)
        jobs += [(name, seeds[start : start + CHUNK]) for start in range(0, count, CHUNK)]
    total, passed, failed, seconds = Report(), defaultdict(int), defaultdict(list), defaultdict(float)
    with ProcessPoolExecutor(options.processes) as pool:
        for name, report, failures, took in pool.map(run, *zip(*jobs, strict=True)):
            if failures and not failed[name]:
                print(f"{name} failed:\n{failures[0][1]}\n", flush=True)
            total.add(report)
            passed[name] += report.schedules
            failed[name] += [seed for seed, _ in failures]
            seconds[name] += took
    for name, count in passed.items():
        each = 1000 * seconds[name] / (count + len(failed[name]))
        seeds = f"  FAILED {len(failed[name])}, seeds {failed[name][:8]}" if failed[name] else ""
        print(f"{name:56}{count:>9,} passed{each:7.1f} ms each{seeds}")
    failures = sum(map(len, failed.values()))
    print(f"\n{total.schedules:,} schedules passed, {failures:,} failed")
    for title, counts in (("checked", total.checked), ("injected", total.faults)):
        print(f"{title}: {', '.join(f'{count:,} {what}' for what, count in counts.most_common())}")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
