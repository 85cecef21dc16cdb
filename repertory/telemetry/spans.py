"""Spans, made from commits and effects.

A span cannot outlive its process, and an execution may rest for days. So an execution has one span for each
stretch that it runs, all under the `send` span whose id is stored with its message.
"""

import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from msgspec.structs import replace
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from repertory.actors.agent.sending import Answered
from repertory.actors.agent.shelves import Shelves
from repertory.actors.agent.state import AgentState
from repertory.actors.agent.tools import redacted
from repertory.actors.calls import Finished
from repertory.actors.state import CallState, Execution
from repertory.codecs import facts
from repertory.codecs.addresses import name_of
from repertory.codecs.commands import Outcome, Submit
from repertory.codecs.context import Manifest
from repertory.codecs.errors import Failure
from repertory.codecs.messages import Message, Reply, Setup
from repertory.queries.redaction import Hidden, hide, shown
from repertory.runtime.actor import Actor
from repertory.runtime.effects import Effect
from repertory.runtime.step import Step
from repertory.telemetry import content
from repertory.telemetry.meters import Meters

log = logging.getLogger("repertory")

Work = Callable[[Effect], Awaitable[Any]]

_W3C = TraceContextTextMapPropagator()
_PROVIDERS = {"chat": "openai", "responses": "openai", "messages": "anthropic"}  # by wire
_FINISH_REASONS = {"end": "stop", "length": "length", "refusal": "content_filter"}


def stamped(tracer: Tracer, address: str, submit: Submit) -> Submit:
    parent = _extract(submit.trace) if submit.trace else None
    span = tracer.start_span(f"send {name_of(address)}", parent, SpanKind.PRODUCER, _about(address))
    span.end()
    carrier: dict[str, str] = {}
    _W3C.inject(carrier, trace.set_span_in_context(span))
    return replace(submit, trace=carrier.get("traceparent", ""))


class Spans:
    """Of one shell, and used on its loop."""

    def __init__(self, tracer: Tracer, meters: Meters, with_content: bool) -> None:
        self._tracer, self._meters, self._with_content = tracer, meters, with_content
        self._running: dict[str, tuple[str, Span]] = {}  # by address: the execution and its stretch

    # Executions

    def committed(self, step: Step[Any]) -> None:
        address, current = step.address, step.state.current
        for fact in step.facts:
            if type(fact) is facts.Ended:
                outcome = fact.outcome
                span = self._take(address, outcome.execution_id)
                _conclude(span or self._begin(step.actor, outcome.execution_id, fact.trace), outcome)
        if current is None:
            return
        if step.status == "running":
            self._stretch(step.actor, current)
        elif span := self._take(address, current.id):
            _end(span, step.status)
        elif any(type(fact) is facts.Started for fact in step.facts):  # it came to rest at once
            _end(self._begin(step.actor, current.id, current.submit.trace), step.status)

    def stop(self) -> None:
        while self._running:
            _, (_, span) = self._running.popitem()
            _end(span, "interrupted")

    def _stretch(self, actor: Actor, execution: Execution) -> Span:
        if actor.address not in self._running:
            submit = execution.submit
            above = submit.parent and self._running.get(submit.parent.address)
            span = self._begin(actor, execution.id, submit.trace, above[1] if above else None)
            if execution.version:
                span.set_attribute("gen_ai.agent.version", execution.version)
            self._running[actor.address] = (execution.id, span)
        return self._running[actor.address][1]

    def _begin(self, actor: Actor, execution_id: str, traceparent: str, above: Span | None = None) -> Span:
        name, what = name_of(actor.address), "agent" if actor.behaviour.kind == "agent" else "workflow"
        attributes = {
            **_about(actor.address),
            "gen_ai.operation.name": f"invoke_{what}",
            f"gen_ai.{what}.name": name,
            "repertory.execution.id": execution_id,
        }
        parent = trace.set_span_in_context(above) if above else _extract(traceparent)
        return self._tracer.start_span(f"invoke_{what} {name}", parent, attributes=attributes)

    def _take(self, address: str, execution_id: str) -> Span | None:
        running = self._running.get(address)
        return self._running.pop(address)[1] if running and running[0] == execution_id else None

    # Effects

    def instrument(self, effect: Effect, work: Work) -> Work:
        """The actor's state is read now, since it will have moved on by the time that the work ends."""
        actor, state = effect.actor, effect.actor.state
        if state is None or state.current is None:
            return work
        verb, _, subject = effect.key.rpartition(" ")
        call = state.current.calls.get(subject)
        if call is not None and call.phase == "started" and verb in ("", "reconcile"):
            return partial(self._call, self._under(actor), replace(call), _hidden(state), bool(verb), work)
        if verb == "model" and isinstance(state, AgentState) and state.turn.asking and state.manifest:
            return partial(self._chat, self._under(actor), state.manifest, work)
        return work

    def _under(self, actor: Actor) -> Context:
        execution = actor.state.current
        if execution.standing.status != "running":  # an attempt during an outage
            return _extract(execution.submit.trace)
        return trace.set_span_in_context(self._stretch(actor, execution))

    def _current(self, name: str, parent: Context, kind: SpanKind, attributes: dict[str, Any]) -> Any:
        # An exception's text may quote content, so none is recorded.
        return self._tracer.start_as_current_span(
            name, parent, kind, attributes, record_exception=False, set_status_on_exception=False
        )

    async def _call(
        self, parent: Context, call: CallState, hidden: Hidden, reconciles: bool, work: Work, effect: Effect
    ) -> Any:
        attributes = {
            **_about(effect.actor.address),
            "gen_ai.tool.name": call.name,
            "gen_ai.tool.call.id": call.id,
            "repertory.attempt": call.attempt,
        }
        if not reconciles:
            attributes |= {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.type": "function"}
        if self._with_content and isinstance(call.arguments, str):
            arguments = redacted(call.arguments, hidden.get(call.name, ()))
            attributes["gen_ai.tool.call.arguments"] = content.as_json(arguments)
        name = f"{'reconcile' if reconciles else 'execute_tool'} {call.name}"
        with self._current(name, parent, SpanKind.INTERNAL, attributes) as span:
            finished = await work(effect)
            result = finished.result if isinstance(finished, Finished) else None
            if isinstance(result, facts.CallEnded):
                if result.failure is not None:
                    _fail(span, result.failure.details.get("cause", result.failure.code))
                elif result.error is not None:
                    _fail(span, "tool_error")
                elif self._with_content:
                    span.set_attribute("gen_ai.tool.call.result", content.as_json(result.value))
            return finished

    async def _chat(self, parent: Context, manifest: Manifest, work: Work, effect: Effect) -> Any:
        model, wire, provider = manifest.model.rsplit(" ", 2)
        labels = {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": _PROVIDERS.get(wire, wire) if ":" in provider else provider,
            "gen_ai.request.model": model,
        }
        attributes = {**labels, **_about(effect.actor.address), "repertory.model_call.id": manifest.call_id}
        with self._current(f"chat {model}", parent, SpanKind.CLIENT, attributes) as span:
            began, answered = time.perf_counter(), await work(effect)
            took = time.perf_counter() - began
            if not isinstance(answered, Answered):  # the call was planned again, for another model
                span.update_name("plan")
            elif isinstance(reply := answered.result, Failure):
                _fail(span, reply.code)
                self._meters.model_call(labels | {"error.type": reply.code}, took, answered.usage)
            else:
                span.set_attributes(_reply_attributes(reply))
                self._meters.model_call(labels, took, reply.usage)
                if self._with_content and span.is_recording():
                    span.set_attributes(await _chat_content(effect.actor, manifest, reply))
            return answered


async def _chat_content(actor: Actor, manifest: Manifest, reply: Reply) -> dict[str, str]:
    reader, tools = actor.shell.reader, actor.behaviour.calls.tools  # type: ignore[attr-defined]
    hidden = {name: tool.redact for name, tool in tools.items() if tool.redact}

    def read() -> dict[str, str]:
        setup: Setup = reader.open(reader.blob(manifest.setup), "a setup")
        items = Shelves(actor.address, reader, added=manifest.added).items(manifest.spans)
        answer = hide(Message("assistant", reply.parts), hidden)
        return {
            "gen_ai.system_instructions": content.instructions(setup.instructions),
            "gen_ai.input.messages": content.inputs(m for item in items for m in shown(item).messages),
            "gen_ai.output.messages": content.output(answer, _finish_reason(reply)),
        }

    try:
        return await actor.shell.world.in_thread("read", read)
    except Exception:  # the reply is worth more than its trace
        log.exception("The content of a span could not be read")
        return {}


def _reply_attributes(reply: Reply) -> dict[str, Any]:
    usage = reply.usage
    return {
        "gen_ai.response.finish_reasons": [_finish_reason(reply)],
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
    }


def _finish_reason(reply: Reply) -> str:
    calls = reply.stop == "end" and Message("assistant", reply.parts).calls
    return "tool_call" if calls else _FINISH_REASONS[reply.stop]


def _conclude(span: Span, outcome: Outcome) -> None:
    if outcome.failure is not None and outcome.standing.status == "failed":
        _fail(span, outcome.failure.code)
    _end(span, outcome.standing.status)


def _end(span: Span, status: str) -> None:
    span.set_attribute("repertory.status", status)
    span.end()


def _fail(span: Span, kind: str) -> None:
    span.set_attribute("error.type", kind)
    span.set_status(StatusCode.ERROR)


def _hidden(state: Any) -> Hidden:
    return state.turn.redact if isinstance(state, AgentState) else {}


def _about(address: str) -> dict[str, Any]:
    return {"gen_ai.conversation.id": address}


def _extract(traceparent: str) -> Context:
    return _W3C.extract({"traceparent": traceparent}, Context())
