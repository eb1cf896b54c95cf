"""A tool: a callable, what the model is told about it, and the marks that say how it may run."""

import asyncio
import contextlib
import copy
import dis
import functools
import hashlib
import inspect
from collections.abc import Awaitable, Callable, Sequence
from decimal import Decimal
from types import CodeType
from typing import (
    Any,
    Concatenate,
    Generic,
    Protocol,
    Self,
    TypedDict,
    Unpack,
    overload,
    runtime_checkable,
)

import msgspec
from typing_extensions import ParamSpec, TypeVar

from plainloop._util.aio import BlockingCall, resolved
from plainloop._util.text import short_hash
from plainloop.errors import SetupError
from plainloop.events import Effect
from plainloop.messages import Json
from plainloop.tools import signature
from plainloop.tools.context import Approval, Context
from plainloop.tools.schema import Validator, validator_for_arguments

Function = TypeVar("Function", covariant=True, default=Any)
P = ParamSpec("P")
R = TypeVar("R")
AToolOrSource = TypeVar("AToolOrSource", bound="Tool | ToolSource")

Requirement = bool | Approval | None
ApprovalRule = Callable[[dict[str, Any], Context], Awaitable[Requirement] | Requirement]


class TimedOut(Exception):
    """A call has passed its tool's timeout."""


class Marks(TypedDict, total=False):
    name: str | None
    read_only: bool
    repeatable: bool
    once: Sequence[str] | bool
    requires_approval: Requirement | ApprovalRule
    untrusted: bool
    retries: int
    timeout: float | None
    digest: Callable[[Any], Any] | None


class Tool(Generic[Function]):
    """A tool with a hand-written JSON Schema. `fn` gets the arguments by keyword."""

    read_only = False
    repeatable = False
    once: Sequence[str] | bool = True  # True: the same call runs once in a conversation
    requires_approval: Requirement | ApprovalRule = False
    untrusted = False
    retries = 2
    timeout: float | None = 60
    digest: Callable[[Any], Any] | None = None
    builtin = False
    not_for_serving = ""  # why a server must refuse an agent that has this tool

    # For a tool that is part of a feature, such as tool search.
    reaches: "Sequence[Tool]" = ()  # tools that the run has through this one, and does not list
    dispatches = False  # a call of it with (name, arguments) is that tool's call
    is_action = True  # False keeps its successes out of `actions` and of exported cases
    extensions: Sequence[Any] = ()  # each is an Extension of any run that has the tool

    def __init__(
        self, name: str, description: str | None, schema: Json | None, fn: Callable[..., Any]
    ) -> None:
        """Read the description or the schema from `fn`, if it is None."""
        if not (isinstance(name, str) and name and callable(fn)):
            raise SetupError(f"A tool needs a name and a callable, not {name!r} and {fn!r}.")
        inner = signature.innermost(fn)
        if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
            raise SetupError(f"The tool {name} yields: make it return its result instead.")
        self.name, self.fn = name, fn
        self._description, self._schema = description, schema
        self._is_async = inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(
            type(fn).__call__
        )

    def __call__(self: "Tool[Callable[P, R]]", *args: P.args, **kwargs: P.kwargs) -> R:
        """Call the function itself, with no gate and no journal."""
        returned: R = self.fn(*args, **kwargs)
        return returned

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "Tool[Callable[Concatenate[Any, P], R]]", instance: object, owner: type | None = None
    ) -> "Tool[Callable[P, R]]": ...
    def __get__(self, instance: object, owner: type | None = None) -> "Tool":
        """Make `@tool` work on a method."""
        bind = getattr(self.fn, "__get__", None)
        return self._with(fn=bind(instance, owner)) if bind else self

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"

    def marked(self, **marks: Unpack[Marks]) -> Self:
        if unknown := marks.keys() - Marks.__annotations__.keys():
            known = ", ".join(Marks.__annotations__)
            raise SetupError(f"A tool has no mark {unknown.pop()!r}; the marks are {known}.")
        marked = self._with(**{**marks, "name": marks.get("name") or self.name})
        if marked.retries < 0 or (marked.timeout is not None and marked.timeout <= 0):
            raise SetupError(f"{marked.name} needs retries of 0 or more and a timeout above 0.")
        marked._check_once()
        if callable(rule := marked.requires_approval):
            try:
                inspect.signature(rule).bind({}, None)
            except TypeError:
                problem = f"requires_approval of {marked.name} must take (arguments, context)."
                raise SetupError(problem) from None
        return marked

    @property
    def description(self) -> str:
        return self._interface[0]

    @property
    def schema(self) -> Json:
        return self._interface[1].schema

    @property
    def has_parameters(self) -> bool:
        return bool(self.schema.get("properties") or self.schema.get("additionalProperties"))

    @property
    def effect(self) -> Effect:
        return "read" if self.read_only else "repeatable" if self.repeatable else "write"

    @functools.cached_property
    def definition(self) -> str:
        """Hash what an approval is for: the interface, the marks, the code and what that binds."""
        inner = signature.innermost(self.fn)
        parts = [self.name, self.description, self.schema, self.effect, self.untrusted]
        parts.append(_spell_code(getattr(inner, "__code__", None)))
        if isinstance(self.fn, functools.partial):  # a bound account or limit is behaviour too
            bound = [*self.fn.args, *self.fn.keywords.values()]
            parts.append([repr(each) for each in bound if isinstance(each, str | int | float)])
        code = hashlib.sha256(msgspec.json.encode(parts, order="sorted")).hexdigest()[:16]
        return f"{code}.{short_hash(repr([self.once, _enclosed_values(inner)]))[:16]}"

    def is_defined_as(self, definition: str) -> bool:
        """Tell whether an approval that was asked for under this definition covers the tool."""
        if "." in definition:
            return definition == self.definition
        # Format 1 has only the first half, and plainloop's own tools change with each release.
        module = getattr(signature.innermost(self.fn), "__module__", None) or ""
        return module.startswith("plainloop.") or definition == self.definition.partition(".")[0]

    def validate(self, arguments: Json) -> dict[str, Any]:
        """Convert the arguments for the function, or raise ValueError with words for the model."""
        try:
            values: dict[str, Any] = self._interface[1].convert(arguments)
        except Exception as error:  # a user's validator may raise anything
            raise ValueError(f"Invalid arguments for {self.name}: {error}.") from None
        return values

    async def invoke(self, arguments: dict[str, Any], context: Callable[[], Context]) -> Any:
        """Make one attempt, and raise TimedOut past the tool's timeout."""
        if self._context_names:
            arguments = arguments | dict.fromkeys(self._context_names, context())
        positional = []
        if self._positional_names:
            arguments = dict(arguments)
            positional = [
                arguments.pop(name) for name in self._positional_names if name in arguments
            ]

        if self._is_async:
            pending = self.fn(*positional, **arguments)
        else:
            bound = functools.partial(self.fn, *positional, **arguments)
            call = BlockingCall(bound, name=self.name)
            if call.done and not (call.error or hasattr(call.value, "__await__")):
                return call.value
            pending = call.result()
        try:
            async with asyncio.timeout(self.timeout) as deadline:
                return await resolved(await pending)  # a decorator may hide an async function
        except Exception:
            if deadline.expired():
                raise TimedOut(f"The call timed out after {self.timeout:g} seconds.") from None
            raise

    def _check_once(self) -> None:
        if isinstance(self.once, bool):
            return
        is_list = isinstance(self.once, list | tuple) and self.once
        if not (is_list and all(isinstance(name, str) for name in self.once)):
            raise SetupError(f'once of {self.name} must be False, or a list such as ["order_id"].')
        if self.read_only:
            raise SetupError(f"{self.name} is read_only, so it has no effect for once= to name.")
        if self._schema is None:  # without reading the types, which may be defined further down
            known = [p.name for p in self._parameters]
        else:
            known = list(self._schema.get("properties", ()))
        if unknown := [name for name in self.once if name not in known]:
            raise SetupError(f"once of {self.name} names {unknown[0]!r}, which is no parameter.")

    def _with(self, **changes: Any) -> Self:
        changed = copy.copy(self)
        fresh = {k: v for k, v in vars(self).items() if not _is_cached(type(self), k)}
        changed.__dict__ = fresh | changes
        return changed

    # Read on first use and not when decorating, so that a type may be defined further down.
    @functools.cached_property
    def _interface(self) -> tuple[str, Validator]:
        if self._schema is None:
            given = [p for p in self._parameters if p.name not in self._context_names]
            description, shape = signature.read(self.fn, given)
            return self._description or description, shape
        return self._description or "", validator_for_arguments(self.name, self._schema)

    @functools.cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return signature.open_parameters(self.fn)

    @functools.cached_property
    def _context_names(self) -> list[str]:
        return [p.name for p in self._parameters if signature.is_context(self.fn, p)]

    @functools.cached_property
    def _positional_names(self) -> list[str]:
        return [p.name for p in self._parameters if p.kind is p.POSITIONAL_ONLY]


@runtime_checkable
class ToolSource(Protocol):
    """Gives tools that are not known until a run starts, as an MCP server does.

    It may also have `instructions`, a mapping from a source's name to text for the system prompt.
    """

    async def list_tools(self) -> Sequence[Tool]: ...

    async def aclose(self) -> None: ...


class HasTool(Protocol):
    """An agent."""

    def as_tool(self) -> Tool: ...


class Decorator(Protocol):
    """What `tool(**marks)` gives."""

    @overload
    def __call__(self, fn: AToolOrSource, /) -> AToolOrSource: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, fn: HasTool, /) -> Tool: ...
    @overload
    def __call__(self, fn: Callable[P, R], /) -> Tool[Callable[P, R]]: ...


@overload
def tool(fn: AToolOrSource, /, **marks: Unpack[Marks]) -> AToolOrSource: ...  # type: ignore[overload-overlap]
@overload
def tool(fn: HasTool, /, **marks: Unpack[Marks]) -> Tool: ...
@overload
def tool(fn: Callable[P, R], /, **marks: Unpack[Marks]) -> Tool[Callable[P, R]]: ...
@overload
def tool(**marks: Unpack[Marks]) -> Decorator: ...
def tool(fn: Any = None, /, **marks: Unpack[Marks]) -> Any:
    """Make a tool of a callable, or mark a tool.

    Args:
        name: In place of the function's name.
        read_only: It changes nothing and sends nothing out. Runs beside other reads.
        repeatable: It is safe to run again with the same `Context.idempotency_key`.
        once: The arguments that name its effect, which then needs approval to happen a second
            time in any run. False if each call is an effect of its own.
        requires_approval: True, an `Approval`, or a rule of (validated arguments, Context).
        untrusted: Its results hold outsiders' text. From then on, every write needs approval.
        retries: Further attempts after `Transient`. The default is 2.
        timeout: Seconds for one attempt. The default is 60.
        digest: Turns a bulky result into what the model should see.
    """
    if fn is None:
        return lambda fn: tool(fn, **marks)
    if as_tool := getattr(fn, "as_tool", None):  # an agent
        fn = as_tool()
    elif hasattr(fn, "marked") and not isinstance(fn, Tool):  # a source of tools
        return fn.marked(**marks)
    if not callable(fn):
        raise SetupError(f"{fn!r} is not a tool: pass a function, or give tool() only keywords.")
    base = fn if isinstance(fn, Tool) else Tool(signature.name_of(fn), None, None, fn)
    return base.marked(**marks) if marks else base


def _is_cached(cls: type, name: str) -> bool:
    return isinstance(getattr(cls, name, None), functools.cached_property)


def _spell_code(value: object) -> str:
    """Spell code alike wherever it stands in its file, and whatever its comments."""
    if isinstance(value, CodeType):
        return repr([value.co_code, value.co_names, *map(_spell_code, value.co_consts)])
    return repr(sorted(map(repr, value)) if isinstance(value, frozenset) else value)


def _enclosed_values(fn: object) -> list[str]:
    """Spell the text and numbers that a closure holds, other than those that it changes itself."""
    if not (inspect.isfunction(fn) and fn.__closure__):
        return []
    assigned = {each.argval for each in dis.get_instructions(fn) if each.opname == "STORE_DEREF"}
    values = []
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__, strict=True):
        with contextlib.suppress(ValueError):  # the variable has no value yet
            if name not in assigned and isinstance(cell.cell_contents, str | int | float | Decimal):
                values.append(repr(cell.cell_contents))
    return values
