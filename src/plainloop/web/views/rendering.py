"""The templates, in English or Chinese. They escape every text."""

import functools
import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import jinja2
import msgspec
from markupsafe import Markup

from plainloop._util.text import format_call, one_line, printable
from plainloop.runs.result import Result
from plainloop.runs.trace import describe_media
from plainloop.web.views.figures import is_script
from plainloop.web.views.markdown import render_markdown

_WEB = Path(__file__).parent.parent


def render(name: str, values: dict[str, Any], *, chinese: bool) -> str:
    return _templates(chinese).get_template(f"{name}.html").render(values)


def compile_templates() -> None:
    for templates in map(_templates, (False, True)):
        for name in ("base", "words", "parts", "runs", "run"):
            templates.get_template(f"{name}.html")


@functools.cache
def _templates(chinese: bool) -> jinja2.Environment:
    words = msgspec.json.decode((_WEB / "zh.json").read_bytes()) if chinese else {}
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_WEB / "templates"),
        autoescape=True,
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
        # Direction marks are spelt out, since they can make a call read as another.
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    templates.globals |= {
        "_": lambda text: words.get(text, text),
        "chinese": chinese,
        "Result": Result,
        "format_call": format_call,
        "is_script": is_script,
    }
    templates.filters |= {
        "describe_media": describe_media,
        "dumps": json.dumps,
        "duration": _duration,
        "indented": _indented,
        "markdown": render_markdown,
        "moment": _moment,
        "money": _money,
        "number": "{:,}".format,
        "one_line": one_line,
        "plain": msgspec.to_builtins,
        "spelt": _spelt,
    }
    return templates


def _spelt(value: object) -> str:
    if isinstance(value, str):
        return value
    line = json.dumps(value, ensure_ascii=False)
    return line if len(line) <= 60 else _indented(line)


def _indented(text: str) -> str:
    """Indent a text that is JSON, keeping its numbers as they are written."""
    if text[:1] not in ("{", "["):
        return text
    try:
        return msgspec.json.format(text, indent=2)
    except (msgspec.DecodeError, RecursionError):
        return text


def _money(cents: float | None) -> str:
    """Write dollars, with enough places that a small sum does not read as nothing."""
    if cents is None:
        return "?"
    places = 2 if cents >= 100 else 4 if cents >= 0.01 else 6
    dollars = f"${cents / 100:,.{places}f}"
    return dollars.removesuffix("0" * (places - 2))


def _duration(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:,.1f} s".replace(".0 ", " ")


def _moment(at: float, *, exact: bool = False) -> Markup:
    """Write a time in UTC. The script puts it into the reader's own time zone."""
    moment = datetime.fromtimestamp(at, UTC)
    shown = f"{moment:%m-%d %H:%M:%S}" if exact else f"{moment:%m-%d %H:%M}"
    return Markup('<time datetime="{:%Y-%m-%dT%H:%M:%SZ}"{}>{}</time>').format(
        moment, Markup(" data-exact") if exact else "", shown
    )
