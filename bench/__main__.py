"""Measure Repertory beside its peers and a floor."""

import argparse
import json
import os
import platform
import resource
import statistics
import sys
from pathlib import Path

from bench import harness, report
from bench.harness import PRODUCT, SUBJECTS
from bench.workloads import AGENT_WORKLOADS, WORKLOADS, Figures


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add(
        "workloads",
        nargs="*",
        metavar="workload",
        help=f"all, {', '.join(WORKLOADS)} (default: the first five)",
    )
    choice = parser.add_mutually_exclusive_group().add_argument
    choice("--subjects", nargs="+", choices=SUBJECTS, default=list(SUBJECTS))
    choice("--best", action="store_true", help="of the peers, run only the best known for each row")
    add("--repeat", type=int, default=1, metavar="N", help="report the median of N processes")
    add("--quick", action="store_true", help="tiny sizes, to check that everything runs")
    add(
        "--postgres",
        default="",
        metavar="URL",
        help="a server where the postgres workload may make databases",
    )
    add("--json", type=Path, metavar="FILE", help="write the samples, medians and ratios")
    add("--baseline", type=Path, metavar="FILE", help="fail if a ratio fell clearly below this --json file's")
    add("--chart", type=Path, metavar="FILE", help="draw the ratios as SVG")
    options = parser.parse_args()
    if options.workloads == ["all"]:
        options.workloads = [name for name in WORKLOADS if name != "postgres" or options.postgres]
    if unknown := [name for name in options.workloads if name not in WORKLOADS]:
        parser.error(f"unknown workload: {', '.join(unknown)}")
    if "postgres" in options.workloads and not options.postgres:
        parser.error("the postgres workload needs --postgres URL")
    if options.repeat < 1:
        parser.error("--repeat must be at least 1")
    if options.baseline and (options.quick or not options.baseline.is_file()):
        parser.error("--baseline needs a file that exists, and a run without --quick")
    return options


def collect(
    workload: str, model: str, options: argparse.Namespace, problems: list[str]
) -> dict[str, list[Figures]]:
    """Each subject's samples. Subjects take turns, so that a slow spell of the machine falls on all."""
    ours = [name for name in SUBJECTS if name.startswith((PRODUCT, "floor"))]
    best = [*ours, *(row.best_known for row in WORKLOADS[workload].rows.values())]
    chosen = best if options.best else options.subjects
    samples: dict[str, list[Figures]] = {name: [] for name in chosen if harness.implements(name, workload)}
    # A start is one short event, so it gets more samples, and one before them to fill the file caches.
    warm_up, rounds = (
        (1, 2 + options.repeat) if workload == "cold" and not options.quick else (0, options.repeat)
    )
    for _ in range(warm_up + rounds):
        for subject in list(samples):
            try:
                samples[subject].append(
                    harness.sample(subject, workload, model, options.postgres, options.quick)
                )
            except harness.SubjectError as error:
                print(f"{subject} failed {workload}: {error}", file=sys.stderr)
                problems.append(f"{subject} failed {workload}")
                del samples[subject]
    return {subject: taken[warm_up:] for subject, taken in samples.items()}


def main() -> int:
    options = parse_options()
    baseline = json.loads(options.baseline.read_text())["ratios"] if options.baseline else None
    harness.install_peers()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # `parked` holds thousands of sockets and files
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 20_000)), hard))
    samples: dict[str, dict[str, list[float]]] = {}
    medians: report.Medians = {}
    problems: list[str] = []
    with harness.service("bench.model") as model:
        for workload in options.workloads or AGENT_WORKLOADS:
            taken = collect(workload, model, options, problems)
            for row in WORKLOADS[workload].rows:
                samples[row] = {
                    subject: [figures[row] for figures in runs] for subject, runs in taken.items()
                }
                medians[row] = {subject: statistics.median(runs) for subject, runs in samples[row].items()}
                print(report.table(row, medians[row]), flush=True)
    ratios = {row: round(lead.ratio, 2) for row, lead in report.leads(medians).items()}
    if options.json:
        machine = {
            "platform": platform.platform(),
            "cores": os.cpu_count(),
            "python": platform.python_version(),
        }
        document = {"machine": machine, "quick": options.quick, "ratios": ratios, "medians": medians}
        options.json.write_text(json.dumps(document | {"samples": samples}, indent=1) + "\n")
    if options.chart:
        options.chart.write_text(report.chart(medians), encoding="utf-8")
    if baseline is not None:
        problems += report.regressions(ratios, baseline)
    for problem in problems:
        print(f"FAILED: {problem}", file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
