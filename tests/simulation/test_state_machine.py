"""Hypothesis chooses among all public operations, and shrinks a failure to a short list of them."""

import asyncio

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from office import ADDRESSES, JOBS, Office
from scenarios_agents import EDITS, LIFE, MISSING, READS

from repertory.testing import Simulation
from repertory.testing.schedule import Schedule

one_of = st.sampled_from
addresses, which = one_of(ADDRESSES), st.integers(0, 8)
pauses = one_of([0, 0.002, 0.02, 0.4, 4])


class Operations(RuleBasedStateMachine):
    """The simulation checks the promises at each commit, so no rule needs an invariant of its own."""

    sim = None

    @initialize(seed=st.integers(0, 2**16), tight=st.booleans())
    def open(self, seed, tight):
        self.sim = Simulation(Schedule(seed))
        self.office = Office(self.sim)
        self.sim.run(self.office.deploy(tight=tight))

    def do(self, pause, operation, *arguments):
        async def step():
            operation(*arguments)
            await asyncio.sleep(pause)

        self.sim.run(step())

    @rule(
        address=addresses,
        how=one_of(["ask", "tell", "stream", "unkeyed"]),
        jobs=st.lists(one_of(JOBS), max_size=3),
        pause=pauses,
    )
    def send(self, address, how, jobs, pause):
        self.do(pause, self.office.send, address, how, jobs)

    @rule(
        address=addresses,
        how=one_of(["ask", "tell"]),
        jobs=st.lists(one_of(JOBS), max_size=3),
        if_busy=one_of(["queue", "reject", "interrupt"]),
        deadline=one_of([None, 0.02, 2]),
        after=one_of([None, 0.5, 600]),
        pause=pauses,
    )
    def send_with_options(self, address, how, jobs, if_busy, deadline, after, pause):
        self.do(pause, self.office.send, address, how, jobs, if_busy, deadline, after)

    @rule(address=addresses, job=one_of(["wire", "helper"]), verdict=one_of(["approve", "edit", "reject"]))
    def ask_and_answer(self, address, job, verdict):
        self.do(1, self.office.send, address, "ask", [job])
        self.do(0, self.office.answer, address, verdict)

    @rule(which=which, pause=pauses)
    def send_again(self, which, pause):
        self.do(pause, self.office.repeat, which)

    @rule(address=addresses, verdict=one_of(["approve", "edit", "reject"]), pause=pauses)
    def answer(self, address, verdict, pause):
        self.do(pause, self.office.answer, address, verdict)

    @rule(action=one_of(["cancel", "retry", "result"]), which=which, pause=pauses)
    def act_on_an_execution(self, action, which, pause):
        self.do(pause, self.office.act, action, which)

    @rule(address=addresses, action=one_of(["cancel", "retry_last", "follow"]), pause=pauses)
    def act_on_an_address(self, address, action, pause):
        self.do(pause, getattr(self.office, action), address)

    @rule(event=one_of(["again", "accept"]), pause=pauses)
    def signal(self, event, pause):
        self.do(pause, self.office.signal, event)

    @rule(address=addresses, what=one_of(EDITS), pause=pauses)
    def edit(self, address, what, pause):
        self.do(pause, self.office.edit, address, what)

    @rule(address=addresses, what=one_of(READS))
    def read(self, address, what):
        self.do(0, self.office.inspect, address, what)

    @rule(address=addresses, how=one_of(LIFE), pause=pauses)
    def close_fork_or_purge(self, address, how, pause):
        self.do(pause, self.office.end_life, address, how)

    @rule(seconds=one_of([0.1, 5, 120]), of=one_of(["models", "store"]))
    def outage(self, seconds, of):
        self.do(0, self.sim.outage, seconds, of)

    @rule(grace=one_of([None, 0, 5]))
    def kill_or_close(self, grace):
        self.sim.run(self.sim.crash() if grace is None else self.sim.restart(grace))

    @rule(version=one_of("12"), resume=st.booleans(), without=one_of(MISSING))
    def deploy(self, version, resume, without):
        self.sim.run(self.office.deploy(version, resume, without))

    def teardown(self):
        if self.sim is not None:
            with self.sim:
                if not self.sim.loop.halted:
                    self.sim.run(self.office.close())
                    self.sim.run(self.sim.conclude())


def check(examples):
    options = settings(
        max_examples=examples,
        stateful_step_count=25,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(Operations, settings=options)


def test_the_promises_hold_under_any_operations():
    check(20)


@pytest.mark.slow
def test_the_promises_hold_under_many_more():
    check(200)
