"""Refs to actors that run in another process, behind `repertory serve` or a mounted app."""

from repertory.client.connection import Connection, connect

__all__ = ["Connection", "connect"]
