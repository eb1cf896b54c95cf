"""One call of the tool: start or find the run, report its progress, and ask what it waits for."""

import asyncio
import contextlib
import importlib.metadata
import itertools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from plainloop import events
from plainloop._util.text import short_hash
from plainloop.errors import SetupError
from plainloop.mcp_server import elicitation
from plainloop.mcp_server.tool import Arguments, describe_tool, read_arguments, refusal, tool_result
from plainloop.messages import Json
from plainloop.service import START, Caller, Cursor, RunHandle, RunService, forms
from plainloop.service.errors import words_for_caller
from plainloop.service.retries import RETRY_SECONDS

Context = ServerRequestContext[Any]
Starting = asyncio.Task[RunHandle]
Outcome = types.CallToolResult | types.InputRequiredResult


def build_server(
    service: RunService, caller_of: Callable[[Context], Caller], max_bytes: int
) -> Server[Any]:
    agent, tool = service.agent, describe_tool(service.agent)
    abandoned = AbandonedCalls()

    async def list_tools(context: Context, params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[tool])

    async def call_tool(context: Context, params: types.CallToolRequestParams) -> Outcome:
        if params.name != tool.name:
            raise MCPError(types.INVALID_PARAMS, f"There is no such tool: call {tool.name!r}.")
        try:
            arguments = read_arguments(params.arguments, max_bytes)
            call = ToolCall(service, caller_of(context), context)
            if arguments.run_id:
                run = await call.find(params.request_state or arguments.run_id)
                return await call.go_on(run, arguments.answer, params)
            return await call.start(arguments, params, abandoned)
        except Exception as error:
            return refusal(words_for_caller(error))

    return Server(
        agent.name,
        version=importlib.metadata.version("plainloop"),
        get_tool_input_schema={tool.name: tool.input_schema}.get,  # or each call lists the tools
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )


class _Abandoned(NamedTuple):
    arguments: Arguments
    run: Starting
    until: float


class AbandonedCalls:
    """The runs whose client left before the result, as it does at its timeout.

    MCP marks no retry. So the same call within ten minutes is taken for one, and joins the run.
    """

    def __init__(self) -> None:
        self._calls: dict[str, _Abandoned] = {}  # the oldest first

    def add(self, place: str, arguments: Arguments, run: Starting) -> None:
        self._calls.pop(place, None)
        self._calls[place] = _Abandoned(arguments, run, time.monotonic() + RETRY_SECONDS)

    def take(self, place: str, arguments: Arguments) -> Starting | None:
        """Give the run that this call repeats. Any other call in that place ends the offer."""
        now = time.monotonic()
        for old in [*itertools.takewhile(lambda each: self._calls[each].until < now, self._calls)]:
            del self._calls[old]
        earlier = self._calls.pop(place, None)
        return earlier.run if earlier and earlier.arguments == arguments else None


class ToolCall:
    def __init__(self, service: RunService, caller: Caller, context: Context) -> None:
        self._service = service
        self._caller = caller
        self._context = context
        self._meta: Json = dict(context.meta or {})
        self._reports = 0

    async def start(
        self, arguments: Arguments, params: types.CallToolRequestParams, abandoned: AbandonedCalls
    ) -> Outcome:
        """Start a run; or, with the answers to its forms, go on with the one that this began."""
        user, key = self._text_in_meta("user"), self._text_in_meta("key")
        place = short_hash(repr((self._caller, user, key, arguments.thread or arguments)))
        starting = abandoned.take(place, arguments)
        if params.request_state:
            starting = asyncio.create_task(self.find(params.request_state))
        starting = starting or asyncio.create_task(
            self._service.start(
                self._caller, arguments.goal, thread=arguments.thread or None, user=user, key=key
            )
        )
        try:
            return await self.go_on(await asyncio.shield(starting), "", params)
        except asyncio.CancelledError:
            abandoned.add(place, arguments, starting)
            raise

    async def find(self, run_id: str) -> RunHandle:
        return await self._service.find(self._caller, run_id)

    async def go_on(
        self, run: RunHandle, answer: str, params: types.CallToolRequestParams
    ) -> Outcome:
        """Give a run the user's answers, if there are any, and say how it stands."""
        answers = elicitation.read_responses(params.input_responses or {})
        if answer and not params.request_state:
            items = forms.items_for_user(await self._service.view(self._caller, run))
            for item in [each for each in items if each["kind"] == "question"][:1]:
                answers.add_form("question", item["id"], answer)
        if answers.ids:
            return await self._finish(*await self._service.answer(self._caller, run, answers))
        return await self._finish(run, START, may_ask=not params.input_responses)

    async def _finish(self, run: RunHandle, after: Cursor, *, may_ask: bool = True) -> Outcome:
        while True:
            if "progress_token" in self._meta:
                await self._report_progress(run, after)
            view = await self._service.view(self._caller, run, wait=True)
            items = elicitation.forms_to_elicit(self._context, view) if may_ask else {}
            if not items:
                break
            if self._context.protocol_version in MODERN_PROTOCOL_VERSIONS:
                return elicitation.input_required(view["id"], items)
            answers = await elicitation.elicit_live(self._context, items)
            if not answers.ids:
                break
            run, after = await self._service.answer(self._caller, run, answers)
        return tool_result(self._service.agent, view)

    async def _report_progress(self, run: RunHandle, after: Cursor) -> None:
        """Count the reports, since MCP's number must only rise, and a tool's own starts anew."""
        async with contextlib.aclosing(self._service.follow(self._caller, run, after)) as batches:
            async for batch in batches:
                reports = [_report(event) for _, event in batch] if batch else ["Still working."]
                for report in filter(None, reports):
                    self._reports += 1
                    await self._context.session.report_progress(self._reports, message=report)

    def _text_in_meta(self, name: str) -> str | None:
        """Read what the client's program says, and not its model."""
        value = self._meta.get(f"plainloop/{name}")
        if not isinstance(value, str | None):
            raise SetupError(f"plainloop/{name} in _meta must be a string.")
        return value or None


def _report(event: events.Event | Json) -> str:
    match event:
        case events.Progress():
            return f"{event.text or event.name} {_fraction(event.done, event.total)}".strip()
        case {"type": "Progress", "done": done, "total": total}:
            return f"Working. {_fraction(done, total)}".strip()
        case events.CallStarted():
            return f"Calling {event.name}."
        case events.Replied() | {"type": "Replied"}:
            return "The model has replied."
    return ""


def _fraction(done: float | None, total: float | None) -> str:
    if done is None:
        return ""
    return f"({done:g})" if total is None else f"({done:g}/{total:g})"
