"""What a cluster is made of, as its supervisor and hosts are told. It lives in Ray's memory only."""

import io
import pkgutil
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
from ray.cloudpickle import CloudPickler

from repertory.actors.agent.tools import Tool
from repertory.actors.definition import Definition
from repertory.codecs.errors import DefinitionError, Failure, describe

NAMESPACE = "repertory"
# No CPU, since a frozen host would keep it from its successor. But not nothing: Ray hands the placing of
# an actor that needs nothing to any node at all, which may be the frozen one.
RESOURCES = {"num_cpus": 0, "memory": 64 << 20}

Definitions = Iterable[Definition[Any]] | Callable[[], Iterable[Definition[Any]]]


@dataclass(frozen=True, repr=False)  # the URL may hold a password
class Plan:
    name: str
    url: str
    hosts: int
    frozen_after: float
    wait_for_owner: float
    host_options: dict[str, Any]
    code: bytes  # a `Code`, which only hosts load


class Code(NamedTuple):
    definitions: Definitions
    deps: Any
    make_deps: Callable[[], Any] | None
    options: dict[str, Any]

    def pack(self) -> bytes:
        packed = io.BytesIO()
        try:
            _Packer(packed).dump(self)  # type: ignore[no-untyped-call]
        except Exception as error:
            raise DefinitionError(
                f"the definitions, deps and options cannot be sent to other processes ({describe(error)}); "
                "give a function that returns the definitions, or make_deps=, and each host will call it"
            ) from error
        return packed.getvalue()


class Seat(NamedTuple):
    """A host that is serving. The token changes each time that it opens."""

    token: str
    host: Any


class Seating(NamedTuple):
    """Seat `shard % len(seats)` has the shard, and is None while its host is being replaced."""

    seats: list[Seat | None]
    ended: Failure | None = None

    @property
    def tokens(self) -> list[str | None]:
        return [seat and seat.token for seat in self.seats]


def built(definitions: Definitions) -> Iterable[Definition[Any]]:
    if isinstance(definitions, Definition):
        return [definitions]
    return definitions() if callable(definitions) else definitions


class _Packer(CloudPickler):
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Tool):  # it hides its function from pickle, which would copy the module's globals
            module, name = (getattr(obj.function, part, "") for part in ("__module__", "__name__"))
            if module != "__main__" and getattr(sys.modules.get(module), name, None) is obj:
                return pkgutil.resolve_name, (f"{module}:{name}",)
        reduced = super().reducer_override(obj)  # type: ignore[no-untyped-call]
        if isinstance(obj, type) and reduced is not NotImplemented:  # no host can import it, so it is copied
            if issubclass(obj, msgspec.Struct):  # the copy would have no fields
                raise TypeError(f"{obj.__name__} is a Struct, and must be in a module that hosts can import")
            if "__msgspec_cache__" in vars(obj):
                reduced[2][0].pop("__msgspec_cache__", None)
        return reduced
