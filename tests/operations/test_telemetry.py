import asyncio
import json
import logging
import time

import pytest
from desk import CARD, agents, shipping
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from opentelemetry.semconv._incubating.metrics import gen_ai_metrics

from repertory import ActorSystem, connect
from repertory.errors import CallFailedError
from repertory.server import create_app
from repertory.telemetry import Telemetry
from repertory.testing import simulate
from tests.server.http_kit import TOKEN, running
from tests.waiting import until


class Collector:
    def __init__(self):
        self.exporter, self.reader, self.provider = (
            InMemorySpanExporter(),
            InMemoryMetricReader(),
            TracerProvider(),
        )
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.tracer = self.provider.get_tracer("host")

    def telemetry(self, **options):
        return Telemetry(
            tracer_provider=self.provider, meter_provider=MeterProvider([self.reader]), **options
        )

    def spans(self, name=""):
        return [span for span in self.exporter.get_finished_spans() if span.name.startswith(name)]

    def path(self, span):
        parents = [
            each for each in self.spans() if span.parent and each.context.span_id == span.parent.span_id
        ]
        return [*self.path(parents[0]), span.name] if parents else [span.name]

    def text(self):
        return "".join(span.to_json() for span in self.spans())

    def metrics(self):
        [scope] = self.reader.get_metrics_data().resource_metrics[0].scope_metrics
        return {metric.name: metric.data.data_points for metric in scope.metrics}


@pytest.fixture
def seen():
    return Collector()


def test_spans_nest_from_the_host_down_to_a_tools_own(store, seen):
    def lookup():
        with seen.tracer.start_as_current_span("select"):
            return "private result"

    system = ActorSystem(store, agents(lookup), telemetry=seen.telemetry())
    with system, seen.tracer.start_as_current_span("request"):
        result = system.ref("support/a").ask("clerk use lookup").get()
    above = ["request", "send support", "invoke_agent support"]
    assert seen.path(*seen.spans("select")) == [*above, "invoke_agent clerk", "execute_tool lookup", "select"]
    chats = seen.spans("chat")
    assert seen.path(chats[0]) == [*above, "chat scripted"]
    assert sum(span.attributes["gen_ai.usage.input_tokens"] for span in chats) == result.usage.input_tokens
    assert not any(text in seen.text() for text in ("private result", "use lookup", "Be brief"))


def test_a_trace_crosses_a_connection(store, seen):
    with (
        ActorSystem(store, agents(), telemetry=seen.telemetry()) as system,
        running(create_app(system, token=TOKEN)) as url,
        connect(url, TOKEN, telemetry=Telemetry(tracer_provider=seen.provider)) as connection,
    ):
        ref = connection.ref("support/a")
        for send in (ref.tell, ref.ask, lambda message: list(ref.stream(message))):
            with seen.tracer.start_as_current_span("request"):
                send("hi")
    chats = seen.spans("chat")
    assert len({span.context.trace_id for span in chats}) == 3
    for span in chats:
        assert seen.path(span) == ["request", *["send support"] * 2, "invoke_agent support", "chat scripted"]


def test_one_trace_spans_an_approval_and_a_restart(store, seen):
    with ActorSystem(store, agents(), telemetry=seen.telemetry()) as system:
        pending = system.ref("support/a").ask("clerk refund 7").get().pending
    after = Collector()
    with ActorSystem(store, agents(), telemetry=after.telemetry()) as system:
        system.ref("support/a").approve(pending[0].call_id).get()
    spans = seen.spans() + after.spans()
    assert len({span.context.trace_id for span in spans}) == 1 and after.spans("execute_tool refund")
    stretches = [span.attributes for span in spans if span.name == "invoke_agent support"]
    assert [each["repertory.status"] for each in stretches] == ["suspended", "completed"]


def test_content_follows_the_conventions_and_hides_redacted_parameters(store, seen):
    with ActorSystem(store, [*agents(), shipping], telemetry=seen.telemetry(content=True)) as system:
        ref = system.ref("support/a")
        ref.approve(ref.ask("refund 7").get().pending[0].call_id).get()
        system.ref("shipping/1").ask({}).get()
        system.ref("shipping/1").signal("shipped").get()
    assert CARD not in seen.text()
    [tool] = seen.spans("execute_tool")
    assert json.loads(tool.attributes["gen_ai.tool.call.arguments"]) == {"order": "7", "card": "[redacted]"}
    last = seen.spans("chat")[-1].attributes
    sent = [
        part["type"] for message in json.loads(last["gen_ai.input.messages"]) for part in message["parts"]
    ]
    assert sent == ["text", "tool_call", "tool_call_response"]
    assert "done: refunded 7" in last["gen_ai.output.messages"]
    assert [span.attributes["repertory.status"] for span in seen.spans("invoke_workflow")] == [
        "waiting",
        "completed",
    ]

    used = {name for span in seen.spans() for name in span.attributes if name.startswith("gen_ai.")}
    assert used <= {value for name, value in vars(gen_ai_attributes).items() if name.startswith("GEN_AI_")}
    operations = {span.attributes.get("gen_ai.operation.name") for span in seen.spans()} - {None}
    assert operations <= {each.value for each in gen_ai_attributes.GenAiOperationNameValues}


def test_a_failure_is_marked_and_logged_without_its_text(store, seen, caplog):
    with ActorSystem(store, agents(), telemetry=seen.telemetry()) as system, pytest.raises(CallFailedError):
        system.ref("support/a").ask("use broken").get()
    failed = {span.name: span.attributes["error.type"] for span in seen.spans() if not span.status.is_ok}
    assert failed == {"execute_tool broken": "RuntimeError", "invoke_agent support": "call_failed"}
    assert "warehouse" not in seen.text()
    assert "broken raised RuntimeError" in caplog.text and "desk.py" in caplog.text


@pytest.mark.slow
def test_metrics_and_a_span_that_closing_cuts_short(store, seen):
    async def hang():
        await asyncio.Event().wait()

    with ActorSystem(store, agents(hang), telemetry=seen.telemetry(), grace=0) as system:
        for _ in range(3):
            system.ref("support/a").tell("use hang").get()
        found = until(lambda: "repertory.loop.lag" in (now := seen.metrics()) and seen.spans("chat") and now)
    gauges = {
        name: found[f"repertory.{name}"][0].value for name in ("actors", "backlog", "backlog.max", "effects")
    }
    assert gauges == {"actors": 1, "backlog": 3, "backlog.max": 3, "effects": 1}
    assert found["repertory.commit.size"][0].count == found["repertory.commit.duration"][0].count >= 3
    assert found[gen_ai_metrics.GEN_AI_CLIENT_OPERATION_DURATION][0].count == 1
    assert {point.attributes["gen_ai.token.type"] for point in found["gen_ai.client.token.usage"]} == {
        "input",
        "output",
    }
    assert seen.spans("invoke_agent")[0].attributes["repertory.status"] == "interrupted"


@pytest.mark.slow
def test_tracing_does_no_harm_under_faults():
    async def traced(sim):
        seen = Collector()
        await sim.open(agents(), telemetry=seen.telemetry(content=True))
        result = await sim.finish(await sim.ref("support/a").ask("clerk refund 7"))
        assert result.status == "completed" and seen.spans("chat") and CARD not in seen.text()

    simulate(traced, 20)


def test_a_tool_that_blocks_the_loop_is_named(store, caplog):
    async def hog():
        await asyncio.sleep(0)
        time.sleep(0.26)

    with ActorSystem(store, agents(hog)) as system, caplog.at_level(logging.WARNING, "repertory"):
        assert system.ref("support/a").ask("use hog").get().status == "completed"
    assert "hog blocked the event loop" in caplog.text
