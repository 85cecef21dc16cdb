"""Run by a test, since a process joins only one Ray: three Ray nodes on loopback, one of which freezes."""

import contextlib
import os
import signal
import sys
from pathlib import Path
from unittest.mock import patch

os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")

import ray
from ray import cluster_utils
from ray._private.node import Node

from repertory.cluster import Cluster
from tests.cluster.cluster_kit import WAIT, new_clerk

NODE = {"num_cpus": 1, "object_store_memory": 100 << 20, "include_dashboard": False}


def host_and_raylet(cluster):
    pid = int(cluster.ref("clerk/a").ask("pid").get(WAIT).output)
    return pid, int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


nodes = cluster_utils.Cluster()
try:
    with patch.object(Node, "start_api_server"):  # it would probe for cloud metadata
        nodes.add_node(**NODE)
    ray.init(nodes.address)
    workers = [nodes.add_node(labels={"role": "worker"}, **NODE) for _ in range(2)]
    placed = {"label_selector": {"role": "worker"}}
    with Cluster(sys.argv[1], [new_clerk()], hosts=1, host_options=placed) as cluster:
        frozen = host_and_raylet(cluster)
        assert frozen[1] in [node.all_processes["raylet"][0].process.pid for node in workers]
        for pid in frozen:
            os.kill(pid, signal.SIGSTOP)
        try:
            successor = host_and_raylet(cluster)
            assert successor[1] != frozen[1]
            assert all(node["Alive"] for node in ray.nodes()), "it waited for Ray to give up on the node"
        finally:
            for pid in frozen:
                with contextlib.suppress(ProcessLookupError):  # Ray may have ended it as soon as it could
                    os.kill(pid, signal.SIGCONT)
        assert host_and_raylet(cluster) == successor
finally:
    ray.shutdown()
    nodes.shutdown()
