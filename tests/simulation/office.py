"""A small company of agents that uses every feature, and every public operation as a method.

Seeded scenarios and the Hypothesis state machine both drive it. An operation starts and returns, so
that many are under way at once.
"""

import asyncio
import contextlib
from dataclasses import dataclass
from functools import cache

from repertory import (
    END,
    NOT_PERFORMED,
    Agent,
    Filters,
    Handoff,
    HandoffRunner,
    Limits,
    ToolContext,
    ToolError,
    Workflow,
    errors,
    tool,
)
from repertory.actors.workflow.asks import Ask
from repertory.codecs.messages import Opaque, Reply, Text
from repertory.context import Compaction
from repertory.testing import FunctionModel, call
from repertory.testing.clock import PROCESS

ADDRESSES = ["clerk/a", "clerk/b", "scribe/a", "desk/a", "case/a"]
JOBS = ["look", "pay", "wire", "ship", "slow", "remind", "oops", "boom", "dump", "consult", "helper"]
JOBS += ["transfer_to_clerk", "transfer_to_scribe"]
HISTORY = [
    {"role": "user", "content": "earlier"},
    {
        "role": "assistant",
        "tool_calls": [{"id": "c1", "type": "function", "function": {"name": "pay", "arguments": "{}"}}],
    },
    {"role": "tool", "tool_call_id": "c1", "content": "paid"},
]
SECRET = "hunter2"
LONGEST_REQUEST = 6000  # bytes; the provider's window, which only `scribe` is told

EXPECTED = (
    errors.RefusedError,
    errors.CancelledError,
    errors.CallFailedError,
    errors.ModelError,
    errors.OutputError,
    errors.ExecutionLimitError,
    errors.BudgetError,
    errors.FilteredError,
    errors.OverloadedError,
    errors.NotFoundError,  # after a purge
)


def mask(text):
    if "forbidden" in text:
        raise errors.FilteredError("not allowed")
    return text.replace(SECRET, "*")


def hook(ctx, llm_input):
    llm_input.add("It is Monday.")


def enter(ctx, n):
    ctx.deps.require(n == (ctx.context or {}).get("n", n), "a tool sees the context of another request")
    return ctx.deps


@tool(idempotent=True, timeout=1)
async def look(ctx: ToolContext, n: int):
    await asyncio.sleep(enter(ctx, n).random.choice((0, 0.01, 2)))
    return {"seen": [n, SECRET]}


@tool(filters=[mask], redact=["n"])
def pay(ctx: ToolContext, n: int):
    enter(ctx, n).once(ctx)
    return "paid"


@tool(requires_approval=True, approval_timeout=30, max_concurrency=1)
async def wire(ctx: ToolContext, n: int):
    office, process = enter(ctx, n), PROCESS.get()
    office.require(ctx.idempotency_key in office.approved, "a gated tool ran unapproved")
    office.require(process not in office.wiring, "max_concurrency was exceeded")
    office.once(ctx)
    office.wiring.append(process)
    try:
        await asyncio.sleep(0.05)
    finally:
        office.wiring.remove(process)


def shipped(ctx: ToolContext):
    return "shipped" if ctx.idempotency_key in ctx.deps.done else NOT_PERFORMED


@tool(reconcile=shipped, alone=True)
def ship(ctx: ToolContext, n: int):
    enter(ctx, n).once(ctx)
    return "shipped"


@tool(timeout=1)
async def slow(ctx: ToolContext, n: int):
    office = enter(ctx, n)
    await asyncio.sleep(office.random.choice((0.1, 3)))
    office.once(ctx)


@tool(idempotent=True)
def remind(ctx: ToolContext, n: int):
    enter(ctx, n)
    ctx.tell("clerk/b", f"{n} first")
    ctx.tell("clerk/b", f"{n} pay")
    ctx.tell(ctx.address if ctx.address in ADDRESSES else "clerk/a", f"{n} later", after=5)


def oops(n: int):
    raise ToolError("no such order")


def boom(n: int):
    raise SystemExit(1)


def dump(n: int):
    return "row " * 1200


@tool(idempotent=True)
async def consult(ctx: ToolContext, n: int):
    with contextlib.suppress(errors.RepertoryError):
        other = ctx.deps.sim.ref("clerk/b" if ctx.address == "clerk/a" else "clerk/a")
        return (await other.ask(f"{n} look", key=ctx.idempotency_key)).status


TOOLS = [look, pay, wire, ship, slow, remind, tool(oops), tool(boom), tool(dump), consult]


@dataclass
class Case:
    text: str
    rounds: int = 0


def file_case(ctx: ToolContext, case: Case):
    ctx.deps.once(ctx)
    return {"rounds": case.rounds + 1}


def casework(desk, helper):
    """File it, put it to a runner and an agent, and wait for a person or a timer."""
    flow = Workflow("case", Case, input=lambda text: {"text": text})
    flow.state("file", file_case)
    flow.ask_state(
        "work", lambda case: [Ask(desk, case.text, member="m"), Ask(helper, "0")], uses=[desk, helper]
    )
    flow.wait_state("review")
    flow.transition("file", "work").transition("work", "review")
    flow.transition("review", "file", on="again").transition("review", END, on="accept")
    return flow.transition("review", END, after=3)


class Mind(FunctionModel):
    """It keeps nothing, so that one set of definitions serves every run."""

    async def complete(self, request):
        return await FunctionModel(PROCESS.get().sim.office.model).complete(request)


@cache
def company(version, without):
    model = Mind(None, max_concurrency=2)
    tools = [each for each in TOOLS if each.name != without]
    intern = Agent("intern", model, tools=[wire])
    helper = Agent("helper", model, tools=[wire, pay, slow, TOOLS[7], intern.as_tool()])
    clerk = Agent(
        "clerk",
        [model, Mind(None, name="spare")],
        instructions=f"Release {version}.",
        tools=[*tools, helper.as_tool(share_knowledge=True, filters=[mask])],
        version=version,
    )
    scribe = Agent(
        "scribe",
        model,
        instructions=lambda ctx: f"Release {version}.",
        tools=tools[:3],
        context_window=700,
        context_policy=Compaction(),
        before_llm_input=[hook],
        filters=Filters([mask], [mask], [mask]),
    )
    desk = HandoffRunner("desk", clerk, [Handoff(clerk, scribe), Handoff(scribe, clerk)])
    return scribe if without == "the rest" else casework(desk, helper)


class Office:
    ever_partial = False

    def __init__(self, sim):
        self.sim, self.random, sim.office = sim, sim.random, self
        self.done, self.approved, self.wiring = set(), set(), []
        self.sent, self.executions, self.notified, self.tasks = [], [], {}, []
        self.followed, self.streamed = {}, []

    def require(self, condition, what):
        if not condition:
            self.sim.fail("the office's own rule is broken", what)

    def once(self, ctx):
        self.require(ctx.idempotency_key not in self.done, f"{ctx.idempotency_key} took effect twice")
        self.done.add(ctx.idempotency_key)

    # The model: a message names the tools to call, and now and then the reply goes wrong

    async def model(self, request):
        await asyncio.sleep(self.random.choice((0, 0, 0.01, 0.3)))
        if len(request.body) > LONGEST_REQUEST:
            raise errors.ContextLengthError("too long")
        last = request.messages[-1]
        if last.text.startswith("Summarise"):
            return self.random.choice(("They talked.", "", "They talked. " * 200, call("look", n=0)))
        n, *jobs = last.text.split() if last.role == "user" and last.text[:1].isdigit() else ["0"]
        calls = [
            call(job, input=f"{n} {self.random.choice(('wire', 'pay slow', 'hi', 'boom', 'intern'))}")
            if job in ("helper", "intern")
            else call(job) if job.startswith("transfer") else call(job, n=int(n))
            for job in jobs
            if job in JOBS or job == "intern"
        ]  # fmt: skip
        if self.random.random() < 0.1:
            return self.random.choice(
                [
                    [*calls, call("pay", '{"n":'), call("nothing")],
                    Reply(tuple(calls) or (Text("cut"),), stop="length"),
                    Reply(tuple(calls), stop="refusal"),
                    [Opaque("another", "{}", "hm"), *calls],
                    ["\0 \ud800", *calls],
                    "",
                    "forbidden",
                    errors.AuthError("no credit"),
                    errors.RateLimitError("wait", retry_after=20),
                ]
            )
        return calls or f"All done, {SECRET}. " * self.random.choice((1, 1, 20))

    def on_result(self, result):
        if self.random.random() < 0.1:
            raise ConnectionError("the webhook is down")
        self.notified[result.execution_id] = result.status

    async def deploy(self, version="1", resume=True, without=None, tight=False):
        limits = Limits(max_pending=3, max_backlog=6, max_idle=0, max_threads=1) if tight else None
        self.ever_partial |= without == "the rest"
        self.whole = resume and without is None
        await self.sim.open(
            [company(version, without)],
            self,
            on_result=self.on_result,
            resume=resume,
            limits=limits,
            grace=0.5,
        )

    # Operations

    def start(self, work, address=None, also=()):
        async def watch():
            try:
                answer = await work
            except (*EXPECTED, *also):
                return
            except errors.KeyConflictError:
                # A key sent again is compared as filters left it, and they go with their definition.
                assert self.ever_partial
                return
            if address is not None:
                self.executions.append((address, getattr(answer, "execution_id", answer)))

        self.tasks.append(asyncio.ensure_future(watch()))

    def defined(self, address):
        return address.partition("/")[0] in self.sim.process.definitions

    def send(self, address, how, jobs, if_busy="queue", deadline=None, after=None):
        if not self.defined(address):
            return
        n = len(self.sent)
        text = f"{n} {' '.join(jobs)} {SECRET}"
        self.sent.append((address, text, f"key-{n}", {"n": n}))
        options = {"context": {"n": n}, "deadline": deadline, "if_busy": if_busy}
        ref = self.sim.ref(address)
        if how == "unkeyed":
            ask = self.sim.ref(address, retries=False).ask(text, **options)
            self.start(ask, address, also=(errors.ClosedError, errors.StoreError))
        elif how == "stream":
            self.start(self.read(ref.stream(text, f"key-{n}", **options)), address)
        elif how == "tell":
            self.start(
                ref.tell(text, f"key-{n}", after=after if if_busy == "queue" else None, **options), address
            )
        else:
            self.start(ref.ask(text, f"key-{n}", **options), address)

    async def read(self, stream):
        events = [event async for event in stream]
        self.streamed.append(events)
        return events[-1].result

    def repeat(self, which):
        if self.sent:
            address, text, key, context = self.sent[which % len(self.sent)]
            if self.defined(address):
                self.start(self.sim.ref(address).ask(text, key, context), address)

    def answer(self, address, verdict):
        async def work():
            ref = self.sim.ref(address)
            current = (await ref.status()).current
            for pending in current.pending if current else ():
                if pending.needs == "resolution":
                    await self.resolve(ref, pending)
                elif verdict == "reject":
                    await ref.reject(pending.call_id, "no")
                else:
                    self.approved.add(pending.call_id)
                    edited = dict(pending.arguments) if verdict == "edit" else None
                    await ref.approve(pending.call_id, arguments=edited)

        self.start(work())

    async def resolve(self, ref, pending):
        """The simulation's operator races with this."""
        if pending.call_id in self.done:
            await ref.resolve(pending.call_id, "succeeded", None, round=pending.round)
        else:
            await ref.resolve(pending.call_id, "failed", "given up")

    def act(self, action, which):
        if self.executions:
            address, execution_id = self.executions[-1 - which % len(self.executions)]
            self.start(getattr(self.sim.ref(address), action)(execution_id))

    def signal(self, event):
        self.start(self.sim.ref("case/a").signal(event))

    def end_life(self, address, how):
        ref = self.sim.ref(address)
        if how == "fork":
            self.start(ref.fork("clerk/b"), also=(errors.InputError,))
        else:
            self.start(ref.purge(idle_for=1) if how == "purge if idle" else getattr(ref, how)())

    def cancel(self, address):
        self.start(self.sim.ref(address).cancel())

    def retry_last(self, address):
        if failed := getattr(self.sim.ledger.book(address).state, "failed", None):
            self.start(self.sim.ref(address).retry(failed.id))

    def edit(self, address, what):
        ref = self.sim.ref(address)
        if address == "case/a":
            return
        if what == "create":
            self.start(ref.create(HISTORY, ["Opens at nine."]))
        elif what == "add_knowledge":
            self.start(ref.add_knowledge("Closes at five. " * 10, {"source": "door"}), address)
        else:
            self.start(getattr(ref, what)(), address)

    def inspect(self, address, what):
        self.start(getattr(self.sim.ref(address), what)())

    def follow(self, address):
        async def work():
            async for event in self.sim.ref(address).events(after=0):
                if event.position is not None:
                    self.followed[address].append(event.position)

        if address not in self.followed:
            self.followed[address] = []
            self.reader = asyncio.ensure_future(work())
            self.reader.add_done_callback(lambda task: task.result())

    async def close(self):
        """Bring back the whole company, let everything end, and check the books."""
        self.sim.heal()
        await self.sim.settle()
        if not self.whole:
            await self.deploy()
        await asyncio.gather(*self.tasks)
        await self.drain()
        for address, execution_id in self.executions:
            book = self.sim.ledger.book(address)
            if execution_id in book.ended and not book.accepted[execution_id].submit.only_edits:
                assert self.notified.get(execution_id) == book.ended[execution_id].standing.status
        for address in dict.fromkeys([*self.followed, *(events[-1].address for events in self.streamed)]):
            await self.check_events(address)
        assert SECRET.encode() not in b"".join(self.sim.ledger.book("scribe/a").sealed)
        if self.random.random() < 0.2:
            await self.wipe()

    async def drain(self):
        """With every approval given, no execution is left."""
        for _ in range(200):
            await self.sim.settle()
            open_books = [book for book in self.sim.ledger.books.values() if book.standing]
            if not open_books:
                return
            for book in open_books:
                if book.address in ADDRESSES:
                    self.answer(book.address, "approve")
            await asyncio.sleep(4)
        raise AssertionError(f"{open_books[0].address} stays {open_books[0].standing}")

    async def wipe(self):
        """Mail on its way may bring an address back, so it can take another pass."""
        while left := [a for a in ADDRESSES if self.sim.ledger.book(a).state is not None]:
            await asyncio.gather(*[self.sim.ref(address).purge() for address in left])
            await self.sim.settle()
        for batch in self.sim.store.dump():
            assert not (batch.blobs or batch.appends) and all(key[:1] in b"ef" for key in batch.records), (
                batch
            )

    async def check_events(self, address):
        """Readers that were there at the time, through every crash, saw what a new reader is shown."""
        if len(self.sim.ledger.incarnations(address)) > 1:
            return
        stored = []
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0.5):
                async for event in self.sim.ref(address).events(after=0):
                    stored += [event] if event.position is not None else []
        if address in self.followed:
            assert self.followed[address] == [event.position for event in stored]
        for *events, last in self.streamed:
            if last.address == address:
                own = [each for each in stored if each.execution_id == last.execution_id]
                expected = [
                    each.position for each in own if not hasattr(each, "result") or hasattr(each, "call_id")
                ]
                seen = [event.position for event in events if event.position is not None]
                assert seen == (expected if last.result.status == "completed" else expected[: len(seen)])
