"""An agent's items in memory, each read, measured and encoded once; and requests made of them."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import msgspec

from repertory.actors.agent.budget import Estimate, estimate_tokens, item_tokens
from repertory.codecs.context import ADDED, CONVERSATION, Item, Manifest, Span
from repertory.codecs.messages import Message, Setup
from repertory.codecs.wire import wire_named
from repertory.runtime.reader import Reader

T = TypeVar("T")

_PAGE = 64


class NotInMemory(Exception):
    """An item would have to be read from a remote store, and this is the event loop."""


class Shelf(msgspec.Struct, gc=False):
    """A cache of one stream. An item never changes, so threads may fill it side by side."""

    estimate: Estimate
    items: dict[int, Item] = {}
    tokens: dict[int, int] = {}
    fragments: dict[tuple[str, str], dict[int, bytes]] = {}  # by wire and provider

    def put(self, position: int, item: Item) -> None:
        self.items[position] = item

    def measure(self, position: int, item: Item) -> int:
        tokens = self.tokens[position] = item_tokens(item, self.estimate)
        return tokens


class Shelves:
    def __init__(
        self,
        address: str,
        reader: Reader | None,
        estimate: Estimate = estimate_tokens,
        added: Sequence[Item] = (),
    ) -> None:
        self._address, self.reader, self._estimate = address, reader, estimate
        self._shelves: dict[str, Shelf] = {}
        for position, item in enumerate(added):
            self.shelf(ADDED).put(position, item)

    def view(self, reader: Reader | None, added: Sequence[Item]) -> "Shelves":
        """The same caches, for one call."""
        view = Shelves(self._address, reader, self._estimate, added)
        view._shelves = self._shelves | view._shelves
        return view

    def shelf(self, name: str) -> Shelf:
        if name not in self._shelves:
            self._shelves[name] = Shelf(self._estimate)
        return self._shelves[name]

    def item(self, name: str, position: int) -> Item:
        items = self.shelf(name).items
        if position not in items:
            if self.reader is None:
                raise NotInMemory
            start, least = position, max(position + 1 - _PAGE, 0)  # most walks go from new to old
            while start > least and start - 1 not in items:
                start -= 1
            items.update(enumerate(self.reader.items(self._address, name, start, position + 1), start))
        return items[position]

    def tokens(self, name: str, start: int, stop: int) -> int:
        shelf = self.shelf(name)
        if stop == start + 1 and start in shelf.tokens:
            return shelf.tokens[start]
        return sum(self._each(name, start, stop, shelf.tokens, shelf.measure))

    def messages(self, spans: Iterable[Span]) -> list[Message]:
        return [message for item in self.items(spans) for message in item.messages]

    def items(self, spans: Iterable[Span]) -> list[Item]:
        found: list[Item] = []
        for span in spans:
            found += reversed([self.item(span.shelf, at) for at in reversed(range(span.start, span.stop))])
        return found

    def fragments(self, spans: Iterable[Span], setup: Setup, reasoning_from: int) -> list[bytes]:
        found: list[bytes] = []
        for span in spans:
            start = span.start
            if span.shelf == CONVERSATION and start < reasoning_from:
                start = min(reasoning_from, span.stop)
                found += self._fragments(span.shelf, span.start, start, setup.wire, "")
            found += self._fragments(span.shelf, start, span.stop, setup.wire, setup.provider)
        return found

    def _fragments(self, name: str, start: int, stop: int, wire: str, provider: str) -> list[bytes]:
        known = self.shelf(name).fragments.setdefault((wire, provider), {})

        def encode(position: int, item: Item) -> bytes:
            fragment = known[position] = wire_named(wire).fragment(item.messages, provider)
            return fragment

        return self._each(name, start, stop, known, encode)

    def keep_only(self, spans: Sequence[Span]) -> None:
        """Forget what has fallen out of the window, once there is a good deal of it."""
        for name, old in list(self._shelves.items()):
            own = [span for span in spans if span.shelf == name]
            if len(old.items) > 1.5 * sum(span.stop - span.start for span in own) + 2 * _PAGE:
                new = self._shelves[name] = Shelf(self._estimate)
                kept = [at for span in own for at in range(span.start, span.stop) if at in old.items]
                new.items = {at: old.items[at] for at in kept}
                new.tokens = {at: old.tokens[at] for at in kept if at in old.tokens}
                for key, known in list(old.fragments.items()):
                    new.fragments[key] = {at: known[at] for at in kept if at in known}

    def _each(
        self, name: str, start: int, stop: int, known: dict[int, T], make: Callable[[int, Item], T]
    ) -> list[T]:
        # Usually only the newest are missing. Fill those, and the rest is looked up at C speed.
        position = stop - 1
        while position >= start and position not in known:
            make(position, self.item(name, position))
            position -= 1
        try:
            return list(map(known.__getitem__, range(start, stop)))
        except KeyError:
            for older in range(position, start - 1, -1):
                if older not in known:
                    make(older, self.item(name, older))
            return list(map(known.__getitem__, range(start, stop)))


def rebuild(shelves: Shelves, reader: Reader, manifest: Manifest) -> tuple[Setup, bytes]:
    """A request from its manifest alone. It blocks."""
    setup: Setup = reader.open(reader.blob(manifest.setup), f"the setup of {manifest.call_id}")
    for span in manifest.spans:
        if span.shelf != ADDED:
            shelves.shelf(span.shelf)  # so that what the view reads stays in this cache
    fragments = shelves.view(reader, manifest.added).fragments(manifest.spans, setup, manifest.reasoning_from)
    return setup, wire_named(setup.wire).frame(setup, manifest.stream)(fragments)
