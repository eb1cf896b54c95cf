"""The interpreter: Monty, in a process of its own. It knows nothing of runs or journals."""

import re
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from plainloop._util.text import encodable, head, one_line
from plainloop.extensions.code_mode.process import Process
from plainloop.extensions.code_mode.values import Allowance, to_json
from plainloop.messages import Call, Value
from plainloop.tools.render import render
from plainloop.tools.tool import Tool

if TYPE_CHECKING:
    import pydantic_monty as monty

MAX_OUTPUT = 100_000  # characters that are printed, and as many in the result
MAX_ARGUMENTS = 10_000_000  # characters, in all of a script's calls
MAX_SLEEP_SECONDS = 60  # in all
MAX_HOST_REQUESTS = 10_000  # other than calls, such as for the time

AWAIT_FIRST = "Await the call on its own before you use its value, as in: (await name(...))[key]"

_TIME_TAKEN = re.compile(r"(?<=limit exceeded: )[\d.]+\w{0,2} > ")
_PRELUDE_FILE = "<python-input-0>"  # as Monty names a session's first code
# Monty starts a call to the host at once. Behind a coroutine, only a call that is awaited starts.
_PRELUDE = """
import asyncio, json
__unawaited = []
def __function(name):
    async def call(args, kwargs):
        __unawaited.remove(name)
        return await __call(name, args, kwargs)
    def function(*args, **kwargs):
        __unawaited.append(name)
        return call(args, kwargs)
    return function
"""


class ScriptLimits(NamedTuple):
    seconds: float
    memory: int
    calls: int


class Outcome(Value, frozen=True):
    printed: str = ""
    value: str | None = None  # of the last expression, unless that is None
    is_json: bool = False
    error: str = ""
    unawaited: tuple[str, ...] = ()  # the functions that it called without `await`


class _OverLimit(Exception):
    """The script must end, and cannot be allowed to catch this."""


class Sandbox:
    """Runs one script. Each step gives the calls that it waits for, or its outcome."""

    def __init__(
        self,
        functions: dict[str, Tool],
        limits: ScriptLimits,
        now: Callable[[], Awaitable[float]],
        sleep: Callable[[float], Awaitable[None]],
    ) -> None:
        self._functions = functions
        self._limits = limits
        self._now = now
        self._sleep = sleep
        self._process = Process()
        self._session: monty.MontySession
        self._snapshot: monty.SyncSnapshot
        self._code = ""
        self._printed = ""
        self._waited_at: int | None = None  # the line of the script's last `await`
        self._calls: dict[int, Call] = {}  # those not yet handed out, by Monty's number
        self._handed_out: list[int] = []
        self._calls_left = limits.calls
        self._sleep_left: float = MAX_SLEEP_SECONDS
        self._arguments_left = Allowance(MAX_ARGUMENTS)

    async def start(self, code: str, *, seed: str) -> list[Call] | Outcome:
        # A small model writes a stand-in for a tool, and then believes what that returns.
        defined = re.findall(r"^(?:async +)?def +(\w+)", code, re.MULTILINE)
        if name := next(filter(self._functions.__contains__, defined), None):
            return self.stopped(
                f"It did not run, because it defines {name}, which exists already. Leave out "
                f"every def, and send only the statements, such as: result = await {name}(...)"
            )
        return await self._step(self._start(code, seed))

    async def resume(self, answers: list[Any]) -> list[Call] | Outcome:
        """Go on with a value, or an exception, for each of the calls that the last step gave."""
        return await self._step(self._resume(answers))

    def stopped(self, why: str) -> Outcome:
        return Outcome(self._printed, error=encodable(why))

    async def aclose(self) -> None:
        await self._process.aclose()

    async def _step(self, work: Awaitable[None]) -> list[Call] | Outcome:
        import pydantic_monty as monty

        try:
            await work
            if isinstance(self._snapshot, monty.MontyComplete):
                return await self._outcome(self._snapshot.output)
        except (monty.MontyRuntimeError, monty.MontySyntaxError) as error:
            lines = [each.line for each in error.traceback() if each.filename != _PRELUDE_FILE]
            return self._failed(error.display("type-msg"), lines)
        except (monty.MontyError, _OverLimit) as error:
            return self._failed(str(error), [])
        assert isinstance(self._snapshot, monty.FutureSnapshot)
        position = self._snapshot.position
        if position.filename != _PRELUDE_FILE:
            self._waited_at = self._code.encode().count(b"\n", 0, position.start) + 1
        self._handed_out = sorted(self._calls.keys() & set(self._snapshot.pending_call_ids))
        calls = [self._calls[number] for number in self._handed_out]
        self._calls = {}
        return calls or self.stopped("It waits for something that can never happen.")

    async def _start(self, code: str, seed: str) -> None:
        import pydantic_monty as monty

        limits = monty.ResourceLimits(
            max_feed_duration_secs=self._limits.seconds,
            max_memory=self._limits.memory,
            max_suspensions=2 * self._limits.calls + MAX_HOST_REQUESTS,
        )
        policy = monty.OSPolicy(
            datetime="call_host", sleep="call_host", random_start={"seed": seed}
        )
        self._session = await self._process.open(limits=limits, os_policy=policy)
        self._code = code
        used = sorted(self._functions.keys() & set(re.findall(r"\w+", code)))
        definitions = "\n".join(f"{name} = __function({name!r})" for name in used)
        await self._process.call(self._session.feed_run, _PRELUDE + definitions)
        first = await self._process.call(self._session.feed_start, code, print_callback=self._print)
        await self._serve(first)

    async def _resume(self, answers: list[Any]) -> None:
        import pydantic_monty as monty

        # One at a time, so that the script's tasks wake in the same order in every process.
        for number, answer in zip(self._handed_out, answers, strict=True):
            snapshot = self._snapshot
            if not isinstance(snapshot, monty.FutureSnapshot):
                return
            if number in snapshot.pending_call_ids:
                result: monty.ExternalSettledResult = {"return_value": answer}
                if isinstance(answer, Exception):
                    result = {"exception": answer}
                await self._serve(await self._process.call(snapshot.resume, {number: result}))

    async def _serve(self, snapshot: "monty.SyncSnapshot") -> None:
        """Answer the script until it has ended, or all of its tasks wait for calls."""
        import pydantic_monty as monty

        while not isinstance(snapshot, monty.FutureSnapshot | monty.MontyComplete):
            if isinstance(snapshot, monty.NameLookupSnapshot):
                snapshot = await self._process.call(snapshot.resume)
            elif not snapshot.is_os_function:
                snapshot = await self._process.call(snapshot.resume, self._take_call(snapshot))
            elif answer := await self._answer_os(snapshot.function_name, snapshot.args):
                snapshot = await self._process.call(snapshot.resume, answer)
            else:  # files, the environment and other modules
                snapshot = await self._process.call(snapshot.resume_not_handled)
        self._snapshot = snapshot

    def _take_call(self, snapshot: "monty.FunctionSnapshot") -> "monty.ExternalResult":
        match snapshot.function_name, snapshot.args:
            case "__call", (str(name), tuple(args), dict(kwargs)) if name in self._functions:
                tool = self._functions[name]
            case unknown, _:
                return {"exception": NameError(f"name {unknown!r} is not defined")}
        if not self._calls_left:
            limit = self._limits.calls
            raise _OverLimit(f"A script may make {limit:,} calls. Do the job in smaller parts.")
        self._calls_left -= 1
        positional = dict(zip(tool.schema.get("properties", ()), args, strict=False))
        if len(positional) < len(args) or positional.keys() & kwargs.keys():
            return {"exception": TypeError(f"Give {name} its arguments by keyword, once each.")}
        try:
            arguments = to_json(positional | kwargs, self._arguments_left, strict=True)
        except ValueError as error:
            return {"exception": ValueError(f"The arguments of {name} {error}.")}
        self._calls[snapshot.call_id] = Call(tool.name, arguments)
        return {"future": ...}

    async def _answer_os(self, name: str, args: tuple[Any, ...]) -> "monty.ExternalResult | None":
        if name in ("time.sleep", "asyncio.sleep"):
            self._sleep_left -= max(args[0], 0)
            if not self._sleep_left >= 0:
                raise _OverLimit(f"A script may sleep for {MAX_SLEEP_SECONDS} seconds in all.")
            await self._sleep(args[0])
            return {"return_value": None}
        if name == "time.time":
            return {"return_value": await self._now()}
        if name not in ("date.today", "datetime.now"):
            return None
        now = datetime.fromtimestamp(await self._now(), UTC)
        if name == "date.today":
            return {"return_value": now.date()}
        zone = args[0] if args else None
        return {"return_value": now.astimezone(zone) if zone else now.replace(tzinfo=None)}

    def _print(self, stream: str, text: str) -> None:
        room = MAX_OUTPUT - len(self._printed)
        if room >= 0:
            cut = "\n[The rest of what it printed is left out.]" if len(text) > room else ""
            self._printed += encodable(text[:room]) + cut

    async def _outcome(self, output: Any) -> Outcome:
        try:
            text, is_json, _ = render(to_json(output, Allowance(MAX_OUTPUT), strict=False))
        except ValueError as error:
            return self.stopped(f"It ran to its end, but the values of its last line {error}.")
        listing = "[str(name)[:80] for name in __unawaited[:100]]"
        left = await self._process.call(self._session.feed_run, listing)
        unawaited = tuple(name for name in dict.fromkeys(left) if name in self._functions)
        return Outcome(self._printed, None if output is None else text, is_json, "", unawaited)

    def _failed(self, message: str, lines: list[int]) -> Outcome:
        """End with an error, after the script's own lines that led to it."""
        message = _TIME_TAKEN.sub("", message)  # it varies, so a replay would differ
        if "'coroutine' object" in message:  # await binds more loosely than [...] and a dot
            message += f"\n{AWAIT_FIRST}"
        places = {line: f"Line {line}" for line in lines}
        if not places and self._waited_at:  # a limit, or a call inside `gather`
            places = {self._waited_at: f"At or after line {self._waited_at}"}
        source = dict(enumerate(self._code.split("\n"), 1))
        shown = [f"{place}: {one_line(source.get(n, ''), 200)}" for n, place in places.items()]
        return self.stopped("\n".join([*shown[-5:], head(message, 600)]))
