"""OpenTelemetry spans and metrics in the GenAI conventions, made by a reader of the events."""

from typing import Any, NamedTuple, TypeVar

import msgspec

from plainloop import events
from plainloop._util.aio import resolved
from plainloop.agent import Agent
from plainloop.errors import missing_extra
from plainloop.events import Event
from plainloop.messages import Call, Json, Usage
from plainloop.models.providers import ALIASES, PROVIDERS
from plainloop.run import OnEvent
from plainloop.runs.load import load_state

try:
    from opentelemetry import metrics, trace
except ModuleNotFoundError as error:
    raise missing_extra("otel", "OpenTelemetry") from error


AnAgent = TypeVar("AnAgent", bound=Agent)

_STANDARD_NAMES = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "vertex": "gcp.vertex_ai",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}
_REQUEST = ""  # the key of a model's span, among those of calls

# The attributes of a span that its metrics share. An id would make a time series for each run.
_DIMENSIONS = (
    "gen_ai.operation.name",
    "gen_ai.provider.name",
    "gen_ai.request.model",
    "gen_ai.agent.name",
    "gen_ai.tool.name",
)
_REQUEST_DURATION = "gen_ai.client.operation.duration", "Duration of a request to a model."
_DURATIONS = {
    "chat": _REQUEST_DURATION,
    "embeddings": _REQUEST_DURATION,
    "invoke_agent": ("gen_ai.invoke_agent.duration", "Duration of a run, until it ends or waits."),
    "execute_tool": ("gen_ai.execute_tool.duration", "Duration of a tool call."),
}
_TOKEN_BUCKETS = [4**power for power in range(14)]
_SECOND_BUCKETS = [0.01 * 2**power for power in range(14)]


def instrument(
    agent: AnAgent,
    *,
    content: bool = False,
    tracer_provider: trace.TracerProvider | None = None,
    meter_provider: metrics.MeterProvider | None = None,
) -> AnAgent:
    """Trace and measure each run, request and tool call of the agent and its sub-agents.

    Goals, replies, arguments, results and the texts of errors are left out unless `content`.
    """
    tracer = trace.get_tracer("plainloop", tracer_provider=tracer_provider)
    meter = metrics.get_meter("plainloop", meter_provider=meter_provider)
    spans = _Spans(agent, tracer, _Metrics(meter), content=content)
    providers, earlier = (tracer_provider, meter_provider), agent.on_event
    if isinstance(earlier, _Watcher) and earlier.providers == providers:
        earlier = earlier.earlier  # or everything would count twice
    agent.on_event = _Watcher(spans, providers, earlier)
    return agent


class _Watcher:
    """Makes the spans, and then tells the watcher that the agent had before."""

    def __init__(self, spans: "_Spans", providers: object, earlier: OnEvent | None) -> None:
        self._spans, self.providers, self.earlier = spans, providers, earlier

    async def __call__(self, event: Event) -> None:
        try:
            await self._spans.see(event)
        finally:
            await resolved(self.earlier(event) if self.earlier else None)


class _Operation(NamedTuple):
    """A span, and what its metrics need. A span that is not sampled keeps nothing itself."""

    span: trace.Span
    began: float
    dimensions: Json


class _Metrics:
    def __init__(self, meter: metrics.Meter) -> None:
        self._tokens = meter.create_histogram(
            "gen_ai.client.token.usage",
            unit="{token}",
            description="Number of input and output tokens used.",
            explicit_bucket_boundaries_advisory=_TOKEN_BUCKETS,
        )
        histograms = {
            name: meter.create_histogram(
                name,
                unit="s",
                description=description,
                explicit_bucket_boundaries_advisory=_SECOND_BUCKETS,
            )
            for name, description in dict(_DURATIONS.values()).items()
        }
        self._durations = {each: histograms[name] for each, (name, _) in _DURATIONS.items()}

    def record_tokens(self, request: _Operation, usage: Usage) -> None:
        counts = {"input": usage.input_tokens}
        if request.dimensions["gen_ai.operation.name"] == "chat":
            counts["output"] = usage.output_tokens
        for kind, count in counts.items():
            self._tokens.record(count, request.dimensions | {"gen_ai.token.type": kind})

    def record_duration(self, operation: _Operation, ended: float, error: str | None) -> None:
        histogram = self._durations[operation.dimensions["gen_ai.operation.name"]]
        failure = {"error.type": error} if error else {}
        histogram.record(max(ended - operation.began, 0), operation.dimensions | failure)


class _Run(msgspec.Struct):
    whole: _Operation
    model: str
    calls: dict[str, Call]
    open: dict[str, _Operation] = {}  # by call id, or by the ticket of a request beside the loop
    children: dict[str, trace.Span] = {}  # the spans of the calls that are sub-agents, by run id


class _Spans:
    def __init__(
        self, agent: Agent, tracer: trace.Tracer, measures: _Metrics, *, content: bool
    ) -> None:
        self._agent, self._tracer, self._content = agent, tracer, content
        self._metrics = measures
        self._runs: dict[str, _Run] = {}

    async def see(self, event: Event) -> None:
        if isinstance(event, events.Started):
            self._begin(event, event, event.last_model.name if event.last_model else "", {})
        elif isinstance(event, events.Resumed) and event.run_id not in self._runs:
            state = await load_state(self._agent.journal, event.run_id)
            calls = {call_id: progress.call for call_id, progress in state.open_calls.items()}
            self._begin(event, state.started, state.conversation.model.name, calls)
        elif run := self._runs.get(event.run_id):
            self._apply(run, event)

    def _begin(
        self, event: Event, started: events.Started, model: str, calls: dict[str, Call]
    ) -> None:
        above = self._runs.get(started.parent or "")
        parent = above.children.get(event.run_id) if above else None
        if parent or not started.parent:  # a sub-agent is traced from the top of its team
            attributes = {"gen_ai.agent.name": started.agent, "plainloop.run.id": event.run_id}
            if started.thread:
                attributes["gen_ai.conversation.id"] = started.thread
            whole = self._start("invoke_agent", started.agent, parent, event, attributes)
            if model:  # a run records its model only if that has changed
                whole.span.set_attributes(_model(model))
            self._runs[event.run_id] = _Run(whole, model, calls)

    def _apply(self, run: _Run, event: Event) -> None:
        span = run.whole.span
        match event:
            case events.Goal():
                self._quote(span, "input.messages", [_message("user", event.text)])
            case events.ModelChosen():
                run.model = event.model.name
                span.set_attributes(_model(run.model))
            case events.Requested():
                run.open[_REQUEST] = self._start_request(run, event, event)
            case events.Reserved():
                run.open[event.request.ticket] = self._start_request(run, event.request, event)
            case events.Charged() if event.ticket in run.open:
                self._charged(run.open.pop(event.ticket), event)
            case events.Replied():
                run.calls = {call.id: call for call in event.calls}
                self._replied(run.open.pop(_REQUEST), event)
            case events.RequestFailed() if _REQUEST in run.open:
                self._end(run.open.pop(_REQUEST), event, event.kind, event.error)
            case events.Chosen():
                run.calls = {call.id: call for call in event.calls}
            case events.Decided() if event.arguments is not None:
                if call := run.calls.get(event.id.partition("@")[0]):
                    run.calls[call.id] = call.replace(arguments=event.arguments)
            case events.CallStarted() if event.call_id not in run.open:
                attributes = {"gen_ai.tool.name": event.name, "gen_ai.tool.call.id": event.call_id}
                tool = self._start("execute_tool", event.name, span, event, attributes)
                self._quote(tool.span, "tool.call.arguments", run.calls[event.call_id].arguments)
                run.open[event.call_id] = tool
                if event.child:
                    run.children[event.child] = tool.span
            case events.CallFinished() if event.call_id in run.open:
                tool = run.open.pop(event.call_id)
                self._quote(tool.span, "tool.call.result", event.value)
                self._end(tool, event, None if event.ok else event.status, event.text)
            case events.Ended() | events.Queued():
                outcome, reason = (
                    getattr(event, "outcome", "queued"),
                    getattr(event, "reason", None),
                )
                for operation in self._runs.pop(event.run_id).open.values():
                    self._end(operation, event, reason)
                span.set_attribute("plainloop.outcome", outcome)
                self._end(run.whole, event, reason, getattr(event, "detail", ""))

    def _start_request(self, run: _Run, request: events.Requested, event: Event) -> _Operation:
        attributes = _model(request.model.name if request.model else run.model)
        name = attributes["gen_ai.request.model"]
        if not request.max_output:  # it asks for no text
            return self._start("embeddings", name, run.whole.span, event, attributes)
        attributes["gen_ai.request.max_tokens"] = request.max_output
        return self._start("chat", name, run.whole.span, event, attributes)

    def _replied(self, request: _Operation, reply: events.Replied) -> None:
        self._count(request, reply.usage, reply.cost_cents, estimated=reply.estimated)
        finish = "tool_call" if reply.calls else reply.finish.replace("refused", "content_filter")
        request.span.set_attribute("gen_ai.response.finish_reasons", [finish])
        message = _message("assistant", reply.text, *reply.calls) | {"finish_reason": finish}
        self._quote(request.span, "output.messages", [message])
        self._end(request, reply)

    def _charged(self, request: _Operation, charge: events.Charged) -> None:
        """End a request beside the loop. One that has used nothing was refused, or not sent."""
        if not (charge.usage.total_tokens or charge.bound):
            self._end(request, charge, "failed")
            return
        self._count(request, charge.usage, charge.cost_cents, estimated=bool(charge.bound))
        self._end(request, charge)

    def _count(
        self, request: _Operation, usage: Usage, cents: float | None, *, estimated: bool
    ) -> None:
        if not estimated:  # the conventions allow only counts that the provider gave
            self._metrics.record_tokens(request, usage)
        request.span.set_attributes(
            {
                "gen_ai.usage.input_tokens": usage.input_tokens,
                "gen_ai.usage.output_tokens": usage.output_tokens,
                "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens,
                "gen_ai.usage.cache_write.input_tokens": usage.cache_write_tokens,
                "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
            }
        )
        if cents is not None:
            request.span.set_attribute("plainloop.cost_cents", cents)

    def _start(
        self, operation: str, name: str, parent: trace.Span | None, event: Event, attributes: Json
    ) -> _Operation:
        attributes = {"gen_ai.operation.name": operation} | attributes
        is_request = _DURATIONS[operation] == _REQUEST_DURATION
        span = self._tracer.start_span(
            f"{operation} {name}",
            trace.set_span_in_context(parent) if parent else None,
            trace.SpanKind.CLIENT if is_request else trace.SpanKind.INTERNAL,
            attributes,
            start_time=int(event.at * 1e9),
        )
        dimensions = {key: attributes[key] for key in _DIMENSIONS if key in attributes}
        return _Operation(span, event.at, dimensions)

    def _end(
        self, operation: _Operation, event: Event, error: str | None = None, why: str = ""
    ) -> None:
        self._metrics.record_duration(operation, event.at, error)
        span = operation.span
        if error:
            span.set_attribute("error.type", error)
            span.set_status(trace.StatusCode.ERROR, why if self._content else None)
        span.end(int(event.at * 1e9))

    def _quote(self, span: trace.Span, name: str, value: Any) -> None:
        if self._content:
            span.set_attribute(f"gen_ai.{name}", msgspec.json.encode(value).decode())


def _model(name: str) -> Json:
    prefix, _, rest = name.partition(":")
    prefix = ALIASES.get(prefix, prefix)
    known = prefix in PROVIDERS or prefix == "local"  # a bare name may hold a colon too
    provider, model = (prefix, rest or prefix) if known else ("openai", name)
    provider = _STANDARD_NAMES.get(provider, provider)
    return {"gen_ai.provider.name": provider, "gen_ai.request.model": model}


def _message(role: str, text: str, *calls: Call) -> Json:
    parts: list[Json] = [{"type": "text", "content": text}] if text else []
    parts += [
        {"type": "tool_call", "id": c.id, "name": c.name, "arguments": c.arguments} for c in calls
    ]
    return {"role": role, "parts": parts}
