"""The checks at the end of a simulated run, when all is healed and at rest."""

from collections.abc import Iterator

from repertory.codecs import layout
from repertory.codecs.addresses import shard_of
from repertory.codecs.errors import RepertoryError
from repertory.persistence import Persistence
from repertory.replay import replay
from repertory.runtime.reader import Reader
from repertory.runtime.shell import Shell
from repertory.runtime.stores import Store
from repertory.testing.ledger import INDEX, LEAK, LOST, REBUILD, REWRITTEN, STUCK, UNTRUE, Book, Ledger

Finding = tuple[str, str]

_LATENESS = 5.0  # seconds, of a timer


def unrest(ledger: Ledger, shell: Shell) -> str:
    """What is still under way, if anything is."""
    for effect in shell.running:
        return f"{effect.key} of {effect.actor.address} is still running"
    for address, actor in shell.actors.items():
        if actor.busy:
            return f"{address} is still busy"
    for address, book in ledger.books.items():
        if book.state is None or (shell.awake is not None and address not in shell.awake):
            continue
        standing = book.standing
        if book.state.purging:
            if not book.state.root:
                return f"{address} is still being purged"
            continue
        if standing is not None and standing.status in ("running", "retrying"):
            return f"{address} is still {standing.status}"
        if book.state.outbox and not (standing and standing.status == "blocked"):
            return f"{address} still has mail for {', '.join(book.state.outbox)}"
    return ""


def audit(ledger: Ledger, store: Store, shell: Shell) -> Iterator[Finding]:
    persistence = Persistence(store)
    for book in ledger.books.values():
        if book.state is not None:
            yield from _stored(book, store, persistence)
            yield from _at_rest(book, ledger)
    for call_id, call in ledger.calls.items():
        returned = any(run.outcome == "returned" and not run.process.dead for run in call.runs)
        if returned and not (call.ended or call.late or ledger.purged):
            yield UNTRUE, f"{call_id} returned with no crash, and its result is not in the journal"
    yield from _indexes(Reader(store), shell)
    yield from _leaks(ledger, shell)


def _stored(book: Book, store: Store, persistence: Persistence) -> Iterator[Finding]:
    address = book.address
    if store.read(layout.stream_key(address, layout.JOURNAL)) != book.sealed:
        yield REWRITTEN, f"that of {address} is not the sum of what was appended to it"
    try:
        replay(persistence, address)  # each request was sent under its manifest's digest, which this checks
    except RepertoryError as error:
        yield REBUILD, str(error)


def _at_rest(book: Book, ledger: Ledger) -> Iterator[Finding]:
    state, standing = book.state, book.standing
    if state.purging:
        return
    open_ids = {*state.queue, *state.scheduled, *([state.current.id] if state.current else [])}
    for execution_id in book.accepted:
        if execution_id not in book.ended and execution_id not in open_ids:
            yield LOST, f"{execution_id} of {book.address} has neither ended nor a place in the queue"
    if standing is None:
        if state.queue:
            yield STUCK, f"{book.address} is idle, and has messages waiting"
        return
    if not (standing.reason or standing.pending or standing.wait):
        yield STUCK, f"{book.address} is {standing.status}, and gives no reason"
    yield from _family(book, ledger)


def _family(book: Book, ledger: Ledger) -> Iterator[Finding]:
    """With no mail under way, a parent and its children must agree."""
    current = book.state.current
    for child in current.children.values() if not book.state.outbox else ():
        own = ledger.book(child.address)
        if own.state is None or own.state.outbox:
            continue
        if child.execution_id in own.ended:
            yield LOST, f"{book.address} never heard that its child {child.address} has ended"
        elif own.state.current.id == child.execution_id and own.standing != child.standing:
            yield LOST, f"{book.address} does not know how its child {child.address} stands"
    parent = current.submit.parent
    above = parent and ledger.book(parent.address).state
    if above and not above.outbox and not (above.current and parent.request in above.current.children):
        yield LEAK, f"{book.address} has not ended, and its parent no longer waits for it"


def _indexes(reader: Reader, shell: Shell) -> Iterator[Finding]:
    expected = set()
    for row in reader.rows(layout.HEADERS):
        address, header = row.key[1:].decode(), reader.open(row.value, "a header")
        expected.update(layout.index_keys(address, shard_of(address), header))
        if shell.awake is None and header.due is not None and header.due + _LATENESS < shell.world.now():
            yield STUCK, f"a timer of {address} is overdue"
    for prefix in (b"s", b"t", layout.UNFINISHED):
        for row in reader.rows(prefix):
            if row.key not in expected:
                yield INDEX, f"no header calls for {row.key!r}"


def _leaks(ledger: Ledger, shell: Shell) -> Iterator[Finding]:
    for pool in (shell.threads, *shell._pools.values()):
        if pool.used:
            yield LEAK, f"{pool.used} slots of a pool are held, and nothing runs"
    if shell.backlog != sum(actor.backlog for actor in shell.actors.values()):
        yield LEAK, f"the backlog is counted as {shell.backlog}"
    if shell.waits._edges or shell.intake.waiting:
        yield LEAK, "a wait or an input's screening is still on the books"
    for address, actor in shell.actors.items():
        if not actor.idle:
            yield LEAK, f"{address} can never be evicted: it has waiters, effects or slots"
        if ended := actor.contexts.keys() & ledger.book(address).ended.keys():
            yield LEAK, f"{address} keeps the context variables of {min(ended)}, which has ended"
