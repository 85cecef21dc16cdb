"""Runs one workload on one subject, and prints the figures as its last line."""

import asyncio
import importlib
import json
import sys

from bench.subjects import Setting
from bench.workloads import WORKLOADS, Figures, megabytes_on_disk


async def measure(module: str, setting: Setting) -> Figures:
    workload = WORKLOADS[setting.workload]
    subject = getattr(importlib.import_module(f"bench.subjects.{module}"), workload.needs)
    async with subject(setting) as call:
        figures = await workload.drive(call, workload.quick_size if setting.quick else workload.size, setting)
    if "long-disk" in workload.rows:  # once the store is closed, so that no write-ahead log is counted
        figures["long-disk"] = megabytes_on_disk(setting.folder)
    return figures


if __name__ == "__main__":
    print(json.dumps(asyncio.run(measure(sys.argv[1], Setting(*json.loads(sys.argv[2]))))))
