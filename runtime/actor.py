"""One resident actor: load, decide, commit, release. Also what follows when any of those fails."""

import logging
from contextvars import Context
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from repertory.codecs import layout
from repertory.codecs.addresses import shard_of
from repertory.codecs.commands import Inspect, Submit, Watch
from repertory.codecs.errors import (
    ActorError,
    ConflictError,
    CorruptError,
    FormatError,
    RepertoryError,
    StoreError,
    describe,
)
from repertory.codecs.layout import Header
from repertory.runtime.behaviour import Behaviour
from repertory.runtime.effects import Effect, Pool
from repertory.runtime.future import Future
from repertory.runtime.mailbox import Letter, LoopActor
from repertory.runtime.step import Step, Unread, reindex
from repertory.runtime.stores.base import Batch

if TYPE_CHECKING:
    from repertory.runtime.shell import Shell

log = logging.getLogger("repertory")

_LETTERS_A_TURN = 256  # then other actors get theirs
_RESTARTS = 3
_STORE_FAILURES_HIDDEN = 6  # about three seconds of retries before waiting callers are told


class Actor(LoopActor):
    # Past thirty attributes, CPython gives each instance a whole dict of its own.
    __slots__ = (
        *("shell", "address", "shard", "prefix", "journal", "fence", "step", "busy", "waits_for_slot"),
        *("behaviour", "appliers", "state", "memo", "header", "head", "snapshot_due"),
        *("effects", "waiters", "contexts", "slots", "fetched", "delivery_retries"),
        *("broken", "spent", "backlog", "_crashes", "_store_failures", "_in_doubt"),
    )
    behaviour: Behaviour[Any]

    def __init__(self, shell: "Shell", address: str) -> None:
        super().__init__(address)
        self.shell = shell
        self.address = address
        self.shard = shard_of(address)
        self.prefix = layout.own_prefix(address)
        self.journal = layout.stream_key(address, layout.JOURNAL)
        self.fence = shell.ownership.fence(self.shard)
        # Memory: a function of the store, dropped whenever it might not be.
        self.state: Any = None
        self.memo: Any = None  # the behaviour's cache
        self.header: Header | None = None
        self.head = self.snapshot_due = 0
        # The rest outlives a reload.
        self.busy = False  # in the shell's ready list, loading or committing
        self.waits_for_slot = False
        self.broken = ""  # why it is blocked, once it has used up its restarts
        self.spent = False  # no message is expected, so it need not stay in memory
        self.backlog = self._crashes = self._store_failures = 0
        self._in_doubt: tuple[Step[Any], RepertoryError] | None = None
        self.effects: dict[str, Effect] = {}
        self.waiters: dict[str, tuple[Future[Any], ...]] = {}
        self.contexts: dict[str, Context] = {}
        self.slots: list[Pool] = []
        self.fetched: dict[str, Any] = {}
        self.delivery_retries: dict[str, tuple[int, float]] = {}  # receiver: failures, next try
        self.step: Step[Any] | None = None

    @property
    def dormant(self) -> bool:
        """In a system opened with `resume=False`, it does nothing until it is asked to."""
        return self.shell.awake is not None and self.address not in self.shell.awake

    @property
    def idle(self) -> bool:
        return not (self.busy or self.effects or self.waiters or self.waits_for_slot or self.slots)

    def on_mail(self) -> None:
        if not self.busy:
            self.busy = True
            self.shell.schedule(self)

    def serve(self) -> None:
        if self.state is None:
            self.shell.read(self._load, self._loaded)
        else:
            self._turn()

    # Decide

    def _turn(self) -> None:
        step: Step[Any] = Step(self)
        self.step, letters, culprit = step, self.actor_inbox.letters, None
        self.waits_for_slot = False
        try:
            while letters and len(step.letters) < _LETTERS_A_TURN:
                culprit = letters.popleft()
                step.letters.append(culprit)
                try:
                    self.on_receive(culprit)
                except Unread as unread:
                    letters.appendleft(step.letters.pop())
                    if step.letters:
                        break
                    return self._fetch(unread.args[0])
            culprit = None
            self.fetched.clear()
            if not step.erased:
                self.behaviour.advance(step)
            batch = step.finish()
        except Exception as error:
            return (self._read_failed if _is_passing(error) else self._crashed)(step, culprit, error)
        finally:
            while self.slots:
                self.slots.pop().release()
        if batch is None:
            self._committed(None)
        else:
            self.shell.commit(batch, self._committed)

    def on_receive(self, message: Letter) -> None:
        step, letter = self.step, message
        assert step is not None
        step.letter, position = letter, step.position
        if letter.effect is not None:
            step.effects.pop(letter.effect.key, None)
        if letter.message is None or (letter.effect is not None and letter.effect.void):
            return
        if isinstance(letter.message, Exception):
            raise letter.message
        if self.shell.awake is not None and type(letter.message) not in (Inspect, Watch):
            self.shell.awake.add(self.address)
        try:
            self.behaviour.decide(step, letter.message)
        except RepertoryError as refusal:
            if step.position != position or letter.future is None:
                raise
            step.reply(refusal.with_traceback(None))

    def _fetch(self, name: str) -> None:
        def fetched(fact: Any, error: BaseException | None) -> None:
            if error is None:
                self.fetched[name] = fact
            elif (future := self.actor_inbox.letters.popleft().future) is not None:
                future.fail(error)
            self._turn()

        self.step = None
        self.shell.read(lambda: self.shell.reader.recall(self.address, name), fetched)

    # Release

    def _committed(self, error: RepertoryError | None) -> None:
        step, self.step = self.step, None
        assert step is not None
        if error is None:
            self.head, self.header = step.position, step.header
            self._release(step)
            self._rest()
        else:
            log.warning("A commit for %s failed: %s", self.address, error)
            self._in_doubt, self.state = (step, error), None
            self.serve()

    def _release(self, step: "Step[Any]") -> None:
        shell = self.shell
        self._crashes = self._store_failures = 0
        self.effects, self.waiters = step.effects, step.waiters
        backlog = step.backlog
        if self.actor_inbox.letters:
            backlog += sum(type(letter.message) is Submit for letter in self.actor_inbox.letters)
        shell.backlog += backlog - self.backlog
        self.backlog = backlog
        if step.due is not None:
            shell.timers.note(self.shard, step.due)
        if step.facts:
            shell.feeds.committed(step)
        if step.erased:
            self.state, self.broken = None, ""
            for effect in self.effects.values():
                effect.void = True
        for effect in step.starting:
            effect.start()
        for effect in step.stopping:
            effect.cancel()
        for future, value in step.answers:
            future.fail(value) if isinstance(value, BaseException) else future.set(value)

    def _rest(self) -> None:
        if self.actor_inbox.letters:
            self.shell.schedule(self)
        else:
            self.busy = False
            if not self.effects:
                for held in (self.effects, self.waiters, self.contexts):
                    if not held:
                        held.clear()  # frees its table
                self.shell.rested(self)

    # Load

    def _load(self) -> tuple[Header | None, Behaviour[Any], Any, int, int]:
        shell = self.shell
        if self._in_doubt is not None:
            shell.ownership.check(self.fence)
        header = shell.reader.header(self.address)
        behaviour = shell.behaviour_of(self.address, header.kind if header else None)
        if header is None:
            return None, behaviour, behaviour.state_type(), 0, 0
        return header, behaviour, *shell.reader.fold(self.address, type(behaviour))

    def _loaded(self, memory: Any, error: BaseException | None) -> None:
        if error is not None:
            return self._load_failed(error)
        self.header, self.behaviour, self.state, self.head, snapshot = memory
        self.appliers, self.memo = self.behaviour.appliers, None
        self.snapshot_due = snapshot + self.shell.limits.snapshot_every
        if not self.head:
            self.state.incarnation = self.shell.world.token()
        if self._in_doubt is None:
            return self._turn()
        (step, failure), self._in_doubt = self._in_doubt, None
        wrote = self.header is None if step.erased else bool(step.facts) and self.head == step.position
        if wrote and not isinstance(failure, ConflictError):
            self._release(step)
            return self._rest()
        if isinstance(failure, ConflictError) and not self.head:
            failure = CorruptError(f"{self.address} has a journal but no header")
        self._undo(step)
        self._try_again_later(failure, step.letters)

    # Failures

    def _undo(self, step: "Step[Any]") -> None:
        """Forget a step that was not committed. Its letters are first in the mailbox again."""
        self.step = None
        for effect in step.starting:
            for pool in effect.pools:
                pool.release()
        self.actor_inbox.letters.extendleft(reversed(step.letters or [Letter()]))

    def _try_again_later(self, error: BaseException, letters: list[Letter]) -> None:
        """The store is failing. Callers are told; results wait for it to come back."""
        self._store_failures += 1
        self._refuse(letters, error, waiters=self._store_failures > _STORE_FAILURES_HIDDEN)
        self.shell.later(min(0.025 * 2 ** min(self._store_failures, 7), 2.0), self.serve)

    def _load_failed(self, error: BaseException) -> None:
        letters = list(self.actor_inbox.letters)
        if self.shell.deposed_by(error):
            return
        if _is_passing(error):
            if self._in_doubt is not None and self._store_failures >= _STORE_FAILURES_HIDDEN:
                self._give_up_on(self._in_doubt[0], error)
            patient = self._store_failures < _STORE_FAILURES_HIDDEN
            return self._try_again_later(error, [] if patient else letters)
        if not isinstance(error, RepertoryError):
            error = ActorError(f"{self.address} cannot be rebuilt from its journal: {describe(error)}")
        self._shut_out(error)

    def _give_up_on(self, step: "Step[Any]", error: BaseException) -> None:
        """Tell the callers of a step in doubt. It may yet be found to have landed."""
        for letter in step.letters:
            if letter.future is not None and not letter.future.done():
                letter.future.fail(StoreError(f"{error}; the message may or may not have been stored"))
        step.letters = [letter for letter in step.letters if letter.future is None]

    def _read_failed(self, step: "Step[Any]", culprit: Letter | None, error: Exception) -> None:
        """The store failed the step or an effect. The effect counts as lost, and so is owed again."""
        log.warning("A read for %s failed: %s", self.address, error)
        if culprit is not None and culprit.message is error:
            culprit.message = None
        self.state = None
        self._undo(step)
        self._try_again_later(error, [] if self._store_failures < _STORE_FAILURES_HIDDEN else step.letters)

    def _crashed(self, step: "Step[Any]", culprit: Letter | None, error: Exception) -> None:
        """The behaviour threw. Rebuild the actor from its journal, and after a few tries block it."""
        log.error("%s threw and is rebuilt from its journal", self.address, exc_info=error)
        self.state = None
        self._undo(step)
        reason = f"the actor threw {describe(error)}"
        if culprit is not None and culprit.future is not None:
            self._refuse([culprit], ActorError(f"{self.address}: {reason}"))
        elif culprit is not None and self.broken:
            culprit.message = None
        elif self.broken:
            return self._shut_out(ActorError(f"{self.address}: {reason}"))
        else:
            self._crashes += 1
            self.broken = reason if self._crashes >= _RESTARTS else ""
        self.shell.schedule(self)

    def _shut_out(self, error: RepertoryError) -> None:
        """The actor cannot run at all. Say so to every caller, and in listings."""
        self.abort(error)
        self.actor_inbox.letters.clear()
        self.effects = {key: effect for key, effect in self.effects.items() if effect in self.shell.running}

        def mark(old: Header | None, unreadable: BaseException | None) -> None:
            if old is None or old.reason == str(error):
                return self._rest()
            log.error("%s is blocked: %s", self.address, error)
            new = replace(old, status="blocked", reason=str(error), labels=("blocked",), unfinished=True)
            batch = Batch(self.fence, records=reindex(self.address, self.shard, old, new))
            self.shell.commit(batch, lambda _: self._rest())

        self.shell.read(lambda: self.shell.reader.header(self.address), mark)

    def abort(self, error: RepertoryError) -> None:
        """Fail all who wait on this actor."""
        step = self._in_doubt[0] if self._in_doubt else self.step
        self._in_doubt = None
        self._refuse([*self.actor_inbox.letters, *(step.letters if step else ())], error, waiters=True)

    def _refuse(self, letters: list[Letter], error: BaseException, waiters: bool = False) -> None:
        for letter in letters:
            future, letter.future = letter.future, None
            if future is not None:
                letter.message = None
                future.fail(error)
        if waiters:
            parked, self.waiters = self.waiters, {}
            for execution_id, futures in parked.items():
                for future in futures:
                    known = error.failure().error(execution_id) if isinstance(error, RepertoryError) else None
                    future.fail(known or error)


def _is_passing(error: BaseException) -> bool:
    return isinstance(error, StoreError) and not isinstance(error, CorruptError | FormatError)
