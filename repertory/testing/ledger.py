"""A second set of books, kept from what reaches the store and what is seen to run.

Each entry is checked against the promises as it is made. Only the shared facts and a model's
manifests and replies are known here, so every kind of actor is covered.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from repertory.actors.calls import Operation
from repertory.actors.kinds import KINDS
from repertory.codecs import facts, layout
from repertory.codecs.agent import InputEntered, Replied, ResultsEntered
from repertory.codecs.commands import Delivered, Notice, Outcome, Standing, Submit
from repertory.codecs.context import Manifest
from repertory.codecs.values import digest
from repertory.codecs.workflow import BackedOff
from repertory.replay import difference
from repertory.runtime.reader import Reader
from repertory.runtime.step import Step
from repertory.runtime.stores import Batch, Store
from repertory.testing.clock import PROCESS, Mortal
from repertory.testing.story import Story
from repertory.testing.strict import request_fault

LOST = "an acknowledged message is lost"
TWICE = "a message is handled twice"
ORDER = "messages are handled out of order"
RERUN = "a call runs twice"
UNRECORDED = "an effect runs before its intent is committed"
UNTRUE = "the record of a call is untrue"
STALE = "a stale result is accepted"
INVALID = "a request is invalid"
REBUILD = "the store does not rebuild what ran"
SNAPSHOT = "a snapshot differs from the journal"
REWRITTEN = "the journal is rewritten"
INDEX = "an index entry is wrong"
THREW = "an actor threw"
STUCK = "work neither ends nor rests"
LEAK = "something leaks"
SCENARIO = "the scenario failed"

_NOT_RUN = ("Error: The call was not run", "Error: The call was rejected")


@dataclass
class Book:
    """One incarnation of an address."""

    address: str
    kind: Any = None
    state: Any = None
    sealed: list[bytes] = field(default_factory=list)
    accepted: dict[str, facts.Accepted] = field(default_factory=dict)
    keys: dict[str, str] = field(default_factory=dict)  # to execution ids
    line: list[str] = field(default_factory=list)  # who may start next, in order
    entered: set[str] = field(default_factory=set)
    ended: dict[str, Outcome] = field(default_factory=dict)
    asking: Manifest | None = None
    manifests: dict[str, str] = field(default_factory=dict)  # digest to call id
    replied: set[str] = field(default_factory=set)
    offered: list[str] = field(default_factory=list)  # the keys that the host has sent, in order
    taken: int = 0  # how many of those are accepted or passed over

    @property
    def standing(self) -> Standing | None:
        state = self.state
        return state.current.standing if state and state.current and not state.purging else None


@dataclass
class Run:
    """One run of a tool's or an action's body."""

    process: Mortal
    outcome: str = "running"  # returned, raised
    value: Any = None


@dataclass
class CallBook:
    starts: int = 0
    permits: int = 1  # one more each time that it is found not to have been performed
    starter: Any = None  # the process that committed the last start
    ended: bool = False
    late: bool = False
    runs: list[Run] = field(default_factory=list)

    @property
    def running(self) -> bool:
        return any(run.outcome == "running" and not run.process.dead for run in self.runs)


class Ledger:
    def __init__(self, store: Store, story: Story, fail: Callable[[str, str], None]) -> None:
        self.books: dict[str, Book] = {}
        self.purged: list[Book] = []
        self.calls: dict[str, CallBook] = {}
        self.notices: set[str] = set()  # that `on_result` has taken
        self.counts: Counter[str] = Counter()
        self.on_standing: Callable[[str, Standing], None] = lambda address, standing: None
        self._reader, self._story, self._fail = Reader(store), story, fail

    def book(self, address: str) -> Book:
        return self.books.get(address) or self.books.setdefault(address, Book(address))

    def incarnations(self, address: str) -> list[Book]:
        return [self.book(address), *(book for book in self.purged if book.address == address)]

    # What reaches the store

    def committed(self, batch: Batch) -> None:
        for prefix in batch.erase:
            if (book := self.books.pop(prefix[1:-1].decode(), None)) is not None:
                self._story.note("{} is erased", book.address)
                self.purged.append(book)
                self._check_erasure(book)
        for stream, _, items in batch.appends:
            address, name, _ = stream[1:].decode().split("\0")
            if name == layout.JOURNAL and items:
                self._append(self.book(address), items)
                if layout.own_key(address, layout.SNAPSHOT) in batch.records:
                    self._check_snapshot(self.book(address))

    def _check_erasure(self, book: Book) -> None:
        if book.state is not None and not book.state.purging:
            self._fail(REWRITTEN, f"that of {book.address} is erased, and nobody purged it")
        for other in self.books.values():
            if other.state is not None and other.state.root == book.address:
                self._fail(LEAK, f"{book.address} is erased, and its descendant {other.address} is not")

    def _append(self, book: Book, items: list[bytes]) -> None:
        new = [self._reader.open(item, f"a new fact of {book.address}") for item in items]
        self._story.note("{} commits {}", book.address, new)
        self.counts["facts"] += len(new)
        book.sealed += items
        for fact in new:
            if book.state is None:
                book.kind = KINDS[fact.kind]
                book.state = book.kind.state_type()
                if fact.root and self.book(fact.root).state is None:
                    self._fail(LEAK, f"{book.address} is born, and its root {fact.root} does not exist")
            if (check := _CHECKS.get(type(fact))) is not None:
                check(self, book, fact)
            book.kind.appliers[type(fact)](book.state, fact)
            if type(fact) in (facts.Retried, facts.Started, BackedOff):
                self._reopen(book)

    def _reopen(self, book: Book) -> None:
        """A failed action may run again, by its `retries=` or by a `retry` here or at a parent."""
        for name, open_call in book.state.current.calls.items():
            call = self.calls.get(name)
            if call is not None and open_call.phase in ("new", "ready"):
                call.ended, call.permits = False, len(call.runs) + 1

    def _check_snapshot(self, book: Book) -> None:
        state, position = self._reader.snapshot(book.address, book.kind)
        if position != len(book.sealed):
            self._fail(SNAPSHOT, f"the one of {book.address} at {len(book.sealed)} cannot be loaded")
        elif state != book.state:
            self._fail(SNAPSHOT, f"at {book.address}, {difference(state, book.state)}")

    def _accepted(self, book: Book, fact: facts.Accepted) -> None:
        key = fact.submit.key
        if fact.execution_id in book.accepted or key in book.keys:
            self._fail(TWICE, f"{book.address} accepted {key or fact.execution_id} again")
        book.accepted[fact.execution_id] = fact
        self.counts["messages"] += 1
        if fact.due is None:
            book.line.append(fact.execution_id)
        if key is not None:
            book.keys[key] = fact.execution_id
            self._check_offer(book, key)

    def _check_offer(self, book: Book, key: str) -> None:
        if key in book.offered[book.taken :]:
            book.taken = book.offered.index(key, book.taken) + 1
        elif key in book.offered:
            self._fail(ORDER, f"{book.address} accepted {key} after a message that was sent later")

    def _started(self, book: Book, fact: facts.Started) -> None:
        if fact.execution_id not in book.line:
            return self._fail(TWICE, f"{book.address} started {fact.execution_id}, which was not waiting")
        if book.state.current is not None or book.line[0] != fact.execution_id:
            self._fail(ORDER, f"{book.address} started {fact.execution_id} before its turn")
        book.line.remove(fact.execution_id)

    def _retried(self, book: Book, fact: facts.Retried) -> None:
        earlier = book.ended.pop(fact.execution_id, None)
        if earlier is None or earlier.standing.status != "failed" or book.state.current is not None:
            self._fail(TWICE, f"{book.address} retried {fact.execution_id}, which had not just failed")

    def _input_entered(self, book: Book, fact: InputEntered) -> None:
        if book.state.current.id in book.entered:
            self._fail(TWICE, f"the input of {book.state.current.id} entered {book.address} again")
        book.entered.add(book.state.current.id)

    def _ended(self, book: Book, fact: facts.Ended) -> None:
        execution_id = fact.outcome.execution_id
        if execution_id in book.ended:
            self._fail(TWICE, f"{book.address} ended {execution_id} again")
        book.ended[execution_id] = fact.outcome
        if execution_id in book.line:
            book.line.remove(execution_id)
        if book.state.current is not None and book.state.current.id == execution_id:
            book.asking = None

    def _manifest(self, book: Book, fact: Manifest) -> None:
        book.asking, book.manifests[fact.digest] = fact, fact.call_id

    def _replied(self, book: Book, fact: Replied) -> None:
        if book.asking is None or book.asking.call_id != fact.call_id:
            self._fail(STALE, f"{book.address} took a reply to {fact.call_id}, which it no longer awaited")
        book.asking = None
        book.replied.add(fact.call_id)

    def _results_entered(self, book: Book, fact: ResultsEntered) -> None:
        for message in fact.messages:
            call = self.calls.get(message.call_id)
            if call and len(call.runs) >= call.permits and message.text.startswith(_NOT_RUN):
                self._fail(UNTRUE, f"{book.address} tells the model that {message.call_id} did not run")

    def _call_unknown(self, book: Book, fact: facts.CallUnknown) -> None:
        if "process stopped" in fact.pending.reason and not self.calls[fact.pending.call_id].starter.dead:
            self._fail(UNTRUE, f"{book.address} lost the outcome of {fact.pending.call_id} with no crash")

    def _late_result(self, book: Book, fact: facts.LateResult) -> None:
        self.calls[fact.result.call_id].late = True

    def _call_started(self, book: Book, fact: facts.CallStarted) -> None:
        call = self.calls.setdefault(fact.call_id, CallBook())
        if call.ended:
            self._fail(RERUN, f"{book.address} started {fact.call_id} after its end")
        call.starts, call.starter = call.starts + 1, PROCESS.get()

    def _call_ended(self, book: Book, fact: facts.CallEnded) -> None:
        call = self.calls.setdefault(fact.call_id, CallBook())
        if call.ended or book.state.current is None or fact.call_id not in book.state.current.calls:
            self._fail(STALE, f"{book.address} took a result for {fact.call_id}, which was over")
        call.ended = True

    def _not_performed(self, book: Book, fact: facts.CallNotPerformed) -> None:
        self.calls[fact.call_id].permits += 1

    def _decided(self, book: Book, fact: facts.Decided) -> None:
        if not fact.request:
            call, verdict = self.calls.setdefault(fact.decision.call_id, CallBook()), fact.decision.verdict
            call.permits += verdict == "not_performed"
            call.ended |= verdict in ("rejected", "succeeded", "failed")

    def _delivered(self, book: Book, fact: Delivered) -> None:
        mail = book.state.outbox[fact.to][0]
        if type(mail) is Notice and mail.key not in self.notices:
            self._fail(LOST, f"{book.address} dropped {mail.key}, which on_result never took")
        if type(mail) is Submit and fact.refusal is None:
            receivers = self.incarnations(fact.to)
            if not any(mail.execution_id in each.accepted or mail.key in each.keys for each in receivers):
                self._fail(LOST, f"{book.address} dropped a message that {fact.to} has not stored")

    # What is seen outside the store

    def released(self, step: Step[Any]) -> None:
        book = self.book(step.address)
        if step.erased:
            return
        if step.position != len(book.sealed):
            self._fail(UNRECORDED, f"{step.address} acts on facts that the store does not hold")
        elif step.state != book.state:
            self._fail(REBUILD, f"in the memory of {step.address}, {difference(step.state, book.state)}")

    def answered(self, address: str, answer: Any) -> None:
        """The host has been given an execution's id or its outcome."""
        execution_id = answer.execution_id if type(answer) is Outcome else answer
        books = [book for book in self.incarnations(address) if execution_id in book.accepted]
        if not books:
            self._fail(LOST, f"{address} answered for {execution_id}, and the store does not hold it")
            return
        # One that failed may have been retried since.
        final = type(answer) is Outcome and answer.standing.status in ("completed", "cancelled")
        if final and books[0].ended.get(execution_id) != answer:
            self._fail(LOST, f"the store does not hold the end of {execution_id} that the host was told")

    def requested(self, address: str, wire: str, body: bytes) -> str:
        """Returns the id of the model call."""
        self.counts["requests"] += 1
        if fault := request_fault(wire, body):
            self._fail(INVALID, f"a provider would refuse what {address} sent: {fault}")
        name = digest(body)
        for book in self.incarnations(address):
            if name in book.manifests:
                if book.manifests[name] in book.replied:
                    self._fail(RERUN, f"{address} repeats a model call whose reply it has stored")
                return book.manifests[name]
        self._fail(UNRECORDED, f"{address} sent a request that no stored manifest describes")
        return ""

    def entering(self, process: Mortal, call_id: str, operation: Operation) -> Run:
        """The body of a tool or an action is about to run."""
        call, name = self.calls.setdefault(call_id, CallBook()), f"{operation.name} ({call_id})"
        self._story.note("{} runs", name)
        self.counts["calls"] += 1
        if len(call.runs) >= call.starts:
            self._fail(UNRECORDED, f"{name} runs, and the store does not say that it started")
        elif call.running:
            self._fail(RERUN, f"{name} runs while an earlier attempt still does")
        elif len(call.runs) >= call.permits and not operation.idempotent:
            self._fail(RERUN, f"{name} runs again, and is not idempotent")
        call.runs.append(Run(process))
        return call.runs[-1]


_CHECKS: dict[type, Callable[[Ledger, Book, Any], None]] = {
    facts.Accepted: Ledger._accepted,
    facts.Queued: lambda ledger, book, fact: book.line.append(fact.execution_id),
    facts.Started: Ledger._started,
    facts.Retried: Ledger._retried,
    facts.Stood: lambda ledger, book, fact: ledger.on_standing(book.address, fact.outcome.standing),
    facts.Ended: Ledger._ended,
    facts.CallStarted: Ledger._call_started,
    facts.CallEnded: Ledger._call_ended,
    facts.CallUnknown: Ledger._call_unknown,
    facts.LateResult: Ledger._late_result,
    facts.CallNotPerformed: Ledger._not_performed,
    facts.Decided: Ledger._decided,
    Delivered: Ledger._delivered,
    InputEntered: Ledger._input_entered,
    Manifest: Ledger._manifest,
    Replied: Ledger._replied,
    ResultsEntered: Ledger._results_entered,
}
