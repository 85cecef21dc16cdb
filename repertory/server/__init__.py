"""A system over HTTP: a JSON API, server-sent events and the inspector."""

from importlib.util import find_spec

if not (find_spec("starlette") and find_spec("uvicorn")):
    raise ImportError("serving over HTTP needs an extra: pip install 'repertory[server]'")

from repertory.server.access import Access, Grant
from repertory.server.app import create_app
from repertory.server.serving import serve, serve_inspector

__all__ = ["Access", "Grant", "create_app", "serve", "serve_inspector"]
