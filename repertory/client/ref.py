"""The `Ref` of a connection."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Unpack

from repertory import api
from repertory.actors.agent.knowledge import knowledge_item
from repertory.actors.definition import Output
from repertory.client.events import RemoteStream
from repertory.client.translation import NOTHING
from repertory.codecs.addresses import check_id
from repertory.codecs.errors import InputError
from repertory.codecs.values import plain
from repertory.ref import Ref, SendOptions
from repertory.runtime.future import Future
from repertory.streams import Stream

if TYPE_CHECKING:
    from repertory.client.connection import Connection


class RemoteRef(Ref[Output]):
    """Differs only where a local ref makes stored items or reads commits: that is left to the server."""

    _host: "Connection"

    def stream(
        self, message: Any, key: str | None = None, context: Any = None, **options: Unpack[SendOptions]
    ) -> Stream[Output]:
        submit = self._submit(message, key, context, None, **options)
        _, ask = self._host._operation(self.address, submit, True)
        return RemoteStream(self._host, self._own_address(), ask)

    def events(self, after: int | None = None) -> Stream[Output]:
        return RemoteStream(self._host, self.address, None, after)

    def create(
        self, history: Any = (), knowledge: Iterable[str | tuple[str, Mapping[str, Any]]] = ()
    ) -> Future[None]:
        if isinstance(history, bytes | bytearray):
            try:
                history = history.decode()
            except UnicodeDecodeError as error:
                raise InputError(f"the history is not UTF-8: {error}") from None
        history = plain(list(history) if isinstance(history, Iterator) else history, "the history")
        texts = [knowledge] if isinstance(knowledge, str) else knowledge
        items = [_knowledge(*each) if isinstance(each, tuple) else _knowledge(each, None) for each in texts]
        return self._act("create", api.Create(history, tuple(api.Knowledge(*item) for item in items)))

    def add_knowledge(
        self, text: str, metadata: Mapping[str, Any] | None = None, *, key: str | None = None
    ) -> Future[str]:
        key = None if key is None else check_id(key, "the key")
        return self._act("add_knowledge", api.AddKnowledge(*_knowledge(text, metadata), key))

    def clear_knowledge(self) -> Future[str]:
        return self._act("clear_knowledge")

    def clear_transcript(self) -> Future[str]:
        return self._act("clear_transcript")

    def reset_context(self) -> Future[str]:
        return self._act("reset_context")

    def fork(self, address: str, *, after: str | None = None) -> Future[Ref[Any]]:
        target = RemoteRef[Any](self._host, address)
        return self._host._call(
            self.address, ("fork", api.Fork(target._own_address(), after)), lambda _: target
        )

    def _act(self, name: str, arguments: api.Arguments = NOTHING) -> Future[Any]:
        return self._host._call(self._own_address(), (name, arguments))


def _knowledge(text: str, metadata: Mapping[str, Any] | None) -> tuple[str, dict[str, Any]]:
    checked = knowledge_item(text, metadata)
    return plain(text, "the knowledge"), checked.metadata
