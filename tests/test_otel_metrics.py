"""Metrics and spans as a collector gets them, through the real OTLP exporter."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, ALWAYS_ON
from provider import call, error

from plainloop import Agent, otel


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.bodies[self.path] = self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


class Collector(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Receiver)
        self.bodies = {}

    def run(self, agent, sampler=ALWAYS_ON):
        url = f"http://127.0.0.1:{self.server_port}/v1"
        reader = PeriodicExportingMetricReader(OTLPMetricExporter(f"{url}/metrics"))
        meters, tracers = MeterProvider([reader]), TracerProvider(sampler)
        tracers.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{url}/traces")))
        otel.instrument(agent, tracer_provider=tracers, meter_provider=meters)
        result = agent.run("secret", user="secret")
        meters.shutdown()
        tracers.shutdown()
        return result

    def points(self, name, label):
        """Give a histogram's points, by their value for one attribute."""
        sent = ExportMetricsServiceRequest.FromString(self.bodies["/v1/metrics"])
        [metric] = [m for m in sent.resource_metrics[0].scope_metrics[0].metrics if m.name == name]
        assert metric.unit == ("s" if name.endswith("duration") else "{token}")
        return {labels(point).get(label): point for point in metric.histogram.data_points}

    def spans(self):
        sent = ExportTraceServiceRequest.FromString(self.bodies["/v1/traces"])
        return sent.resource_spans[0].scope_spans[0].spans


def labels(point):
    return {each.key: each.value.string_value for each in point.attributes}


@pytest.fixture
def collector():
    with Collector() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("sampler", [ALWAYS_ON, ALWAYS_OFF])
def test_a_teams_tokens_add_up_whatever_is_sampled(collector, shop, provider, sampler):
    provider.say(call("clerk", task="Look."), call("lookup", order_id="secret"), "149.", "Done.")
    result = collector.run(Agent(provider.model(), tools=[shop.agent(name="clerk")]), sampler)

    tokens = collector.points("gen_ai.client.token.usage", "gen_ai.token.type")
    assert tokens["input"].sum == result.usage.input_tokens > 0
    assert tokens["output"].sum == result.usage.output_tokens > 0
    assert tokens["input"].count == 4
    assert tokens["input"].explicit_bounds[:3] == [1, 4, 16]
    assert labels(tokens["input"]) == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "test",
        "gen_ai.token.type": "input",
    }
    tools = collector.points("gen_ai.execute_tool.duration", "gen_ai.tool.name")
    agents = collector.points("gen_ai.invoke_agent.duration", "gen_ai.agent.name")
    assert (tools.keys(), agents.keys()) == ({"clerk", "lookup"}, {"agent", "clerk"})
    assert not any(b"secret" in body for body in collector.bodies.values())
    assert result.id.encode() not in collector.bodies["/v1/metrics"]


def test_durations_are_those_of_the_spans_and_name_a_failure(collector, shop, provider):
    provider.say(call("lookup", order_id="A"), error(400, "No."))
    collector.run(shop.agent())

    durations = collector.points("gen_ai.client.operation.duration", "error.type")
    assert {kind: point.count for kind, point in durations.items()} == {None: 1, "fatal": 1}
    good, _ = [span for span in collector.spans() if span.name == "chat test"]
    seconds = (good.end_time_unix_nano - good.start_time_unix_nano) / 1e9
    assert durations[None].sum == pytest.approx(seconds, abs=1e-5)
    assert collector.points("gen_ai.client.token.usage", "gen_ai.token.type")["input"].count == 1
