"""One turn of one actor: all that a behaviour can do. Nothing takes effect before the commit."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic

from repertory.codecs import layout
from repertory.codecs.envelope import builtins_of, seal
from repertory.codecs.layout import Born, Header, Mark, Pointer, Snapshot
from repertory.codecs.record import Record
from repertory.runtime.behaviour import S
from repertory.runtime.effects import Effect, Pool
from repertory.runtime.future import Future
from repertory.runtime.mailbox import Letter
from repertory.runtime.stores.base import Batch

if TYPE_CHECKING:
    from repertory.runtime.actor import Actor

MARK = seal(Mark(), {})
_ACTIVITY_PRECISION = 1.0  # seconds


class Unread(Exception):
    """Raised by `recall` on a remote store. The shell reads the fact and offers the message again."""


class Step(Generic[S]):
    letter: Letter  # the one being decided

    def __init__(self, actor: "Actor") -> None:
        self.actor = actor
        self.shell = actor.shell
        self.address = actor.address
        self.state: S = actor.state
        self.now = actor.shell.world.now()
        self.position = actor.head
        self.header = actor.header
        self.held = actor.header.held if actor.header else ""
        self.letters: list[Letter] = []
        self.facts: list[Record] = []
        self.effects = actor.effects.copy()
        self.starting: list[Effect] = []
        self.stopping: list[Effect] = []
        self.waiters = actor.waiters.copy()
        self.answers: list[tuple[Future[Any], Any]] = []
        self.batch = Batch(actor.fence, owner=actor.prefix)
        self._journal: list[bytes] = []
        self._remembered: dict[str, Record] = {}
        self.scope = ""  # whose context variables the effects started now run with
        self.erased = False
        # How the actor stands. `advance` says so afresh in every step.
        self.status, self.reason, self.unfinished, self.backlog = "idle", "", False, 0
        self.labels: tuple[str, ...] = ()
        self.due: float | None = None

    # Facts

    def emit(self, fact: Record) -> None:
        """Record a fact, and apply it. If the commit fails the shell drops this state."""
        if not self.position and type(fact) is not Born:
            self.emit(Born(self.actor.behaviour.kind, self.state.incarnation, self.state.root))
            if self.state.root:
                self.batch.records[layout.own_key(self.state.root, layout.DESCENDANT + self.address)] = MARK
        self.position += 1
        self._journal.append(seal(fact, self.batch.blobs, self.now))
        self.facts.append(fact)
        self.actor.appliers[type(fact)](self.state, fact)

    def new_id(self, prefix: str) -> str:
        """An id that no other fact of any actor has, if a fact is emitted before the next is made."""
        return f"{prefix}_{self.state.incarnation}_{self.position}"

    def remember(self, name: str) -> None:
        """Index the fact just emitted, so that `recall` finds it in any later step."""
        self._remembered[name] = self.facts[-1]
        self.batch.records[self.actor.prefix + name.encode()] = seal(Pointer(self.position - 1), {})

    def recall(self, name: str) -> Any:
        """The remembered fact, or None. For `decide` only, before it has emitted anything."""
        actor = self.actor
        if name in self._remembered or not actor.head:
            return self._remembered.get(name)
        if self.shell.store.local:
            return self.shell.reader.recall(self.address, name)
        if name not in actor.fetched:
            raise Unread(name)
        return actor.fetched[name]

    def append(self, stream: str, position: int, record: Record) -> None:
        """Add to a stream beside the journal. It must follow from the facts, which stay the truth."""
        key, sealed = layout.stream_key(self.address, stream), seal(record, self.batch.blobs, self.now)
        for name, _, items in self.batch.appends:
            if name == key:
                return items.append(sealed)
        self.batch.appends.append((key, position, [sealed]))

    # Callers

    def reply(self, value: Any = None) -> None:
        """Answer the message being decided. An exception is raised to its sender."""
        if self.letter.future is not None:
            self.answers.append((self.letter.future, value))

    def wait(self, topic: str) -> None:
        """Leave the message being decided unanswered until `topic` is settled."""
        if self.letter.deadlock is not None:
            self.reply(self.letter.deadlock)
        elif self.letter.future is not None:
            self.waiters[topic] = (*self.waiters.get(topic, ()), self.letter.future)

    def settle(self, topic: str, value: Any) -> None:
        for future in self.waiters.pop(topic, ()):
            self.answers.append((future, value))

    # Time and effects

    def past(self, due: float) -> bool:
        """Whether `due` has come. If not, the actor is woken then, through evictions and restarts."""
        if due <= self.now:
            return True
        if self.due is None or due < self.due:
            self.due = due
        return False

    def acquire(self, pools: Sequence[Pool] = ()) -> bool:
        """Hold a slot of each pool for the next `run`. If it cannot, the actor advances when it may."""
        shell = self.shell
        # A tool that waits for this actor holds a thread and the grace period, so it must not starve.
        awaited = shell.waits.is_awaited(self.state.root or self.address)
        if shell.closing and not awaited:
            self.unfinished = True
            return False
        for pool in pools:  # noqa: SIM110 (a generator costs more than the rest of this method)
            if not pool.reserve(self.actor, awaited and pool is shell.threads):
                return False
        return True

    def run(
        self,
        key: str,
        work: Callable[[Effect], Awaitable[Any]],
        pools: Sequence[Pool] = (),
        lingers: bool = False,
    ) -> None:
        """Start an effect after the commit. What it returns is the actor's next message."""
        actor = self.actor
        for pool in pools:
            actor.slots.remove(pool)
        effect = Effect(actor, key, work, pools, actor.contexts.get(self.scope, self.shell.context), lingers)
        self.effects[key] = effect
        self.starting.append(effect)

    def bind(self, scope: str) -> None:
        """Keep the context variables of the message's sender for the effects of `scope`."""
        if self.letter.context is not None:
            self.actor.contexts[scope] = self.letter.context

    def unbind(self, scope: str) -> None:
        self.actor.contexts.pop(scope, None)

    def cancel(self, key: str) -> None:
        if key in self.effects:
            self.stopping.append(self.effects[key])

    # The commit

    def finish(self) -> Batch | None:
        """Close the step, and return what it has to write."""
        actor, batch = self.actor, self.batch
        if self.erased:
            batch.appends, batch.blobs, batch.records, batch.erase = [], {}, {}, [actor.prefix]
            self._index(None)
        elif self.position:
            self._summarise()
            self._snapshot()
        if not self._journal and not batch.records:
            return None
        batch.appends.append((actor.journal, actor.head, [] if self.erased else self._journal))
        return batch

    def _summarise(self) -> None:
        old = self.header
        updated = old.updated if old else 0.0
        unfinished = self.unfinished or bool(self.effects) or bool(self.state.outbox)
        fields = (self.status, self.reason, self.labels, unfinished, self.due, self.held)
        changed = not old or fields != (old.status, old.reason, old.labels, old.unfinished, old.due, old.held)
        if self.actor.dormant or not (changed or (self.facts and self.now > updated + _ACTIVITY_PRECISION)):
            return
        self._index(Header(self.actor.behaviour.kind, *fields, self.now if self.facts else updated))

    def _index(self, header: Header | None) -> None:
        self.batch.records.update(reindex(self.address, self.actor.shard, self.header, header))
        self.header = header

    def _snapshot(self) -> None:
        # A large state is written less often, so that snapshots cost a bounded share of each fact.
        actor = self.actor
        if self.facts and self.position >= actor.snapshot_due:
            snapshot = Snapshot(self.position, actor.behaviour.layout, builtins_of(self.state))
            sealed = seal(snapshot, self.batch.blobs)
            self.batch.records[layout.own_key(self.address, layout.SNAPSHOT)] = sealed
            actor.snapshot_due = self.position + max(self.shell.limits.snapshot_every, len(sealed) // 128)


def reindex(address: str, shard: int, old: Header | None, new: Header | None) -> dict[bytes, bytes | None]:
    """The writes that replace an actor's header and its index entries."""
    before = layout.index_keys(address, shard, old) if old else []
    after = layout.index_keys(address, shard, new) if new else []
    records: dict[bytes, bytes | None] = dict.fromkeys(before)
    for key in after:
        if records.pop(key, MARK):
            records[key] = MARK
    records[layout.header_key(address)] = seal(new, {}) if new else None
    return records
