"""Reading a tool's description and parameters from a callable's signature and docstring."""

import functools
import inspect
import re
import sys
import typing
from collections.abc import Callable
from types import SimpleNamespace
from typing import Annotated, Any, NamedTuple, get_args, get_origin

from plainloop.errors import SetupError
from plainloop.messages import Json
from plainloop.tools.context import Context
from plainloop.tools.schema import Validator, join_descriptions, validator_for_type

_EMPTY = inspect.Parameter.empty
_CHINESE_HEADING = re.compile(r"^参数(?:说明)?[:：] *$", re.MULTILINE)
_CHINESE_COLON = re.compile(r"^( +\w+(?: ?\(.*?\))?)：", re.MULTILINE)

_SPELLED_CONTEXT = re.compile(r"(Optional\[)?(plainloop\.)?Context(\[.*\])?( \| None|\])?")


class Parameter(NamedTuple):
    validator: Validator
    default: Callable[[], Any] | None


def innermost(fn: Callable[..., Any]) -> Any:
    """Find the function or method behind partials, decorators and callable objects."""
    fn = inspect.unwrap(fn)
    if isinstance(fn, functools.partial):
        return innermost(fn.func)
    return fn if inspect.isroutine(fn) or inspect.isclass(fn) else fn.__call__


def name_of(fn: Callable[..., Any]) -> str:
    if isinstance(fn, functools.partial) and not hasattr(fn, "__name__"):
        return name_of(fn.func)
    return getattr(fn, "__name__", type(fn).__name__)


def open_parameters(fn: Callable[..., Any]) -> list[inspect.Parameter]:
    """List the parameters that a caller fills. What a partial has bound is kept from the model."""
    inner = inspect.unwrap(fn)
    bound = inner.keywords if isinstance(inner, functools.partial) else {}
    try:
        parameters = inspect.signature(fn).parameters.values()
    except ValueError:
        raise SetupError(f"{fn!r} has no signature: wrap it in a typed function.") from None
    starred = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return [p for p in parameters if p.name not in bound and p.kind not in starred]


def annotation_of(fn: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    """Resolve one annotation alone, so that a type imported only for checking does no harm."""
    if parameter.annotation is _EMPTY:
        return Any
    inner = innermost(fn)
    scope = getattr(inner, "__globals__", None) or vars(inspect.getmodule(inner) or inspect)
    holder = SimpleNamespace(__annotations__={"it": parameter.annotation})
    names = _enclosing_names(inner)
    return typing.get_type_hints(holder, scope, names, include_extras=True)["it"]


def _enclosing_names(inner: Any) -> dict[str, Any]:
    names = dict(vars(type(inner.__self__))) if inspect.ismethod(inner) else {}
    if getattr(inner, "__closure__", None):
        for name, cell in zip(inner.__code__.co_freevars, inner.__closure__, strict=True):
            try:
                names[name] = cell.cell_contents
            except ValueError:  # not assigned yet
                continue
    return {name: value for name, value in names.items() if isinstance(value, type)}


def is_context(fn: Callable[..., Any], parameter: inspect.Parameter) -> bool:
    """Tell whether a parameter is a `Context` or a `Context[Deps]`, perhaps an optional one."""
    try:
        return _names_context(annotation_of(fn, parameter))
    except NameError:  # the class of the deps, or Context itself, is imported only for checkers
        if isinstance(parameter.annotation, str):
            return bool(_SPELLED_CONTEXT.fullmatch(parameter.annotation.strip("'\"")))
        return _names_context(parameter.annotation)


def _names_context(annotation: Any) -> bool:
    return any(
        (get_origin(each) or each) is Context for each in (annotation, *get_args(annotation))
    )


def read(fn: Callable[..., Any], parameters: list[inspect.Parameter]) -> tuple[str, Validator]:
    """Read a callable's description, and build the validator of its arguments."""
    description, texts = _read_docstring(fn)
    fields: dict[str, Parameter] = {}
    for parameter in parameters:
        try:
            fields[parameter.name] = _parameter(fn, parameter, texts.get(parameter.name))
        except Exception as error:
            cause = str(error).strip().splitlines()[0].rstrip(".")
            raise SetupError(
                f"A model cannot fill the parameter {parameter.name!r} of {name_of(fn)} ({cause}): "
                "give it a module-level type that JSON can hold, or pass it in Context.deps."
            ) from error

    properties = {name: dict(field.validator.schema) for name, field in fields.items()}
    definitions = {k: v for p in properties.values() for k, v in p.pop("$defs", {}).items()}
    required = [name for name, field in fields.items() if field.default is None]
    schema = {"type": "object", "properties": properties, "required": required}
    if definitions:
        schema["$defs"] = definitions
    return description, Validator(schema, functools.partial(_convert, fields))


def _parameter(fn: Callable[..., Any], parameter: inspect.Parameter, text: str | None) -> Parameter:
    """Build one parameter's validator and default. `text` is what the docstring says of it."""
    annotation, value = annotation_of(fn, parameter), parameter.default
    if _is_pydantic_field(value):  # written as `amount: int = Field(gt=0)`
        annotation, value = Annotated[annotation, value], _EMPTY
    elif value is None:
        annotation = typing.Optional[annotation]  # noqa: UP045 - it need not be a class
    default = None if value is _EMPTY else lambda: value
    notes = get_args(annotation)[1:] if get_origin(annotation) is Annotated else ()
    for field in filter(_is_pydantic_field, notes):
        if not field.is_required():
            default = functools.partial(field.get_default, call_default_factory=True)
            value = field.default

    validator = validator_for_type(annotation)
    schema = dict(validator.schema)
    if text:
        schema["description"] = join_descriptions(text, schema.get("description"))
    shown = getattr(value, "value", value)  # of an enum
    if isinstance(shown, str | int) or (isinstance(shown, float) and abs(shown) < float("inf")):
        schema["default"] = shown
    return Parameter(Validator(schema, validator.convert), default)


def _is_pydantic_field(value: object) -> bool:
    fields = sys.modules.get("pydantic.fields")  # slow to import, and loaded if a Field exists
    return fields is not None and isinstance(value, fields.FieldInfo)


def _convert(fields: dict[str, Parameter], arguments: Json) -> dict[str, Any]:
    values = {}
    problems = [f"{name[:80]}: no such parameter" for name in arguments if name not in fields][:5]
    for name, field in fields.items():
        if name in arguments:
            try:
                values[name] = field.validator.convert(arguments[name])
            except ValueError as error:
                problems.append(f"{name}: {error}")
        elif field.default:
            values[name] = field.default()
        else:
            problems.append(f"{name}: required, but missing")
    if problems:
        raise ValueError(f"{'; '.join(problems)} (the parameters: {', '.join(fields) or 'none'})")
    return values


def _read_docstring(fn: Callable[..., Any]) -> tuple[str, dict[str, str]]:
    inner = innermost(fn)
    owner = inner.__self__ if getattr(inner, "__name__", "") == "__call__" else None
    return _parse_docstring(
        inspect.cleandoc(inner.__doc__ or "") or inspect.getdoc(owner or inner) or ""
    )


@functools.lru_cache(1024)
def _parse_docstring(text: str) -> tuple[str, dict[str, str]]:
    """Split a docstring into the description and the text of each parameter."""
    import docstring_parser

    text = _CHINESE_COLON.sub(r"\1: ", _CHINESE_HEADING.sub("Args:", text))
    # A docstring that opens with a section would lose its indentation without the newline.
    found = docstring_parser.parse("\n" + text).params if ":" in text or "---" in text else []
    texts = {p.arg_name: p.description for p in found if p.description}
    if not texts:
        return text, {}
    # All but the parameters stays, because what a tool returns and how it fails matter too.
    names = "|".join(map(re.escape, texts))
    entry = re.compile(rf":(param|type) .*|({names})( ?\(.*\))?( ?:.*)?|Args:|Parameters:?|-{{3,}}")
    covered = {line.strip() for each in texts.values() for line in each.splitlines()} - {""}
    lines = [
        x for x in text.splitlines() if not (x.strip() in covered or entry.fullmatch(x.strip()))
    ]
    description = re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip()
    return description, {
        name.strip(): " ".join(each.split())
        for names, each in texts.items()
        for name in names.split(",")  # one text may be for several, as in "x, y: The point."
    }
