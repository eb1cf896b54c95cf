"""OpenTelemetry spans in the GenAI conventions, made by one more reader of the events."""

from typing import Any, TypeVar

import msgspec

from plainloop import events
from plainloop._util.aio import resolved
from plainloop.agent import Agent
from plainloop.errors import missing_extra
from plainloop.events import Event
from plainloop.messages import Call, Json
from plainloop.models.providers import ALIASES, PROVIDERS
from plainloop.runs.load import load_state

try:
    from opentelemetry import trace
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


def instrument(
    agent: AnAgent, *, content: bool = False, tracer_provider: trace.TracerProvider | None = None
) -> AnAgent:
    """Give the agent's runs, and its sub-agents', a span for each run, request and tool call.

    Goals, replies, arguments, results and the texts of errors are left out unless `content`.
    """
    spans = _Spans(agent, trace.get_tracer("plainloop", tracer_provider=tracer_provider), content)
    watcher = agent.on_event

    async def on_event(event: Event) -> None:
        try:
            await spans.see(event)
        finally:
            await resolved(watcher(event) if watcher else None)

    agent.on_event = on_event
    return agent


class _Run(msgspec.Struct):
    span: trace.Span
    model: str
    calls: dict[str, Call]
    open: dict[str, trace.Span] = {}  # by call id
    children: dict[str, trace.Span] = {}  # the spans of the calls that are sub-agents, by run id


class _Spans:
    def __init__(self, agent: Agent, tracer: trace.Tracer, content: bool) -> None:
        self._agent, self._tracer, self._content = agent, tracer, content
        self._runs: dict[str, _Run] = {}

    async def see(self, event: Event) -> None:
        if isinstance(event, events.Started):
            self._begin(event, event, "", {})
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
            span = self._start("invoke_agent", started.agent, parent, event, attributes)
            self._runs[event.run_id] = _Run(span, model, calls)

    def _apply(self, run: _Run, event: Event) -> None:
        match event:
            case events.Goal():
                self._quote(run.span, "input.messages", [_message("user", event.text)])
            case events.ModelChosen():
                run.model = event.model.name
                run.span.set_attributes(_model(run.model))
            case events.Requested():
                name = (attributes := _model(run.model))["gen_ai.request.model"]
                attributes["gen_ai.request.max_tokens"] = event.max_output
                run.open[_REQUEST] = self._start("chat", name, run.span, event, attributes)
            case events.Replied():
                run.calls = {call.id: call for call in event.calls}
                self._replied(run.open.pop(_REQUEST), event)
            case events.RequestFailed():
                self._end(run.open.pop(_REQUEST), event, event.kind, event.error)
            case events.Chosen():
                run.calls = {call.id: call for call in event.calls}
            case events.Decided() if event.arguments is not None:
                if call := run.calls.get(event.id.partition("@")[0]):
                    run.calls[call.id] = call.replace(arguments=event.arguments)
            case events.CallStarted() if event.call_id not in run.open:
                attributes = {"gen_ai.tool.name": event.name, "gen_ai.tool.call.id": event.call_id}
                span = self._start("execute_tool", event.name, run.span, event, attributes)
                self._quote(span, "tool.call.arguments", run.calls[event.call_id].arguments)
                run.open[event.call_id] = span
                if event.child:
                    run.children[event.child] = span
            case events.CallFinished() if event.call_id in run.open:
                self._quote(span := run.open.pop(event.call_id), "tool.call.result", event.value)
                self._end(span, event, None if event.ok else event.status, event.text)
            case events.Ended() | events.Queued():
                outcome, reason = (
                    getattr(event, "outcome", "queued"),
                    getattr(event, "reason", None),
                )
                for span in self._runs.pop(event.run_id).open.values():
                    self._end(span, event, reason)
                run.span.set_attribute("plainloop.outcome", outcome)
                self._end(run.span, event, reason, getattr(event, "detail", ""))

    def _replied(self, span: trace.Span, reply: events.Replied) -> None:
        usage = reply.usage
        finish = "tool_call" if reply.calls else reply.finish.replace("refused", "content_filter")
        span.set_attributes(
            {
                "gen_ai.response.finish_reasons": [finish],
                "gen_ai.usage.input_tokens": usage.input_tokens,
                "gen_ai.usage.output_tokens": usage.output_tokens,
                "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens,
                "gen_ai.usage.cache_write.input_tokens": usage.cache_write_tokens,
                "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
            }
        )
        if reply.cost_cents is not None:
            span.set_attribute("plainloop.cost_cents", reply.cost_cents)
        message = _message("assistant", reply.text, *reply.calls) | {"finish_reason": finish}
        self._quote(span, "output.messages", [message])
        self._end(span, reply)

    def _start(
        self, operation: str, name: str, parent: trace.Span | None, event: Event, attributes: Json
    ) -> trace.Span:
        return self._tracer.start_span(
            f"{operation} {name}",
            trace.set_span_in_context(parent) if parent else None,
            trace.SpanKind.CLIENT if operation == "chat" else trace.SpanKind.INTERNAL,
            {"gen_ai.operation.name": operation} | attributes,
            start_time=int(event.at * 1e9),
        )

    def _end(self, span: trace.Span, event: Event, error: str | None = None, why: str = "") -> None:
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
