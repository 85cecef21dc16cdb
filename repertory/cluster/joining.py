"""Connecting this process to Ray, or starting a private Ray that stays on loopback."""

import logging
import os
import threading
from concurrent.futures import Future
from unittest.mock import patch
from urllib.parse import urlsplit

import ray
from ray._private import ray_constants
from ray._private.node import Node

from repertory.codecs.errors import ClosedError, describe

_OBJECT_STORE_BYTES = 256 << 20  # only batches of calls pass through it
_guard = threading.Lock()


def join_ray(address: str | None, may_start: bool) -> None:
    """This blocks. The process then stays connected until it exits."""
    address = address or os.environ.get("RAY_ADDRESS")
    with _guard:
        if ray.is_initialized():
            return
        if not (address or may_start):
            raise ClosedError("to attach to a cluster, give its ray_address or set RAY_ADDRESS")
        joined: Future[None] = Future()
        threading.Thread(target=_join, args=(address, joined), name="repertory-ray", daemon=True).start()
        joined.result()


def _join(address: str | None, joined: Future[None]) -> None:
    try:
        _init(address or "local")
    except Exception as error:
        return joined.set_exception(ClosedError(f"Ray could not be reached or started: {describe(error)}"))
    joined.set_result(None)
    threading.Event().wait()  # Linux kills Ray's processes when the thread that started them ends


def _init(address: str) -> None:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER = True  # SIGTERM is the application's to handle
    if address == "local" or urlsplit(f"//{address}").hostname in ("127.0.0.1", "localhost", "::1"):
        # Otherwise Ray trades loopback for the interface that routes to 8.8.8.8, and listens on all.
        os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"
        ray_constants.ENABLE_RAY_CLUSTER = False
    if address != "local":
        ray.init(address, logging_level=logging.ERROR)
        return
    # With the dashboard and usage reports off, all that this server does is probe for cloud metadata.
    with patch.object(Node, "start_api_server"):
        ray.init(
            address,
            include_dashboard=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            resources={"TPU": 0},  # finding one leads to the same probe
            logging_level=logging.ERROR,
        )
