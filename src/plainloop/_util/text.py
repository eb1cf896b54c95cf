"""Measuring, shortening and safely showing text."""

import json
import re
import unicodedata
from typing import Any

import msgspec

# Control characters drive terminals, and direction marks make a call read as another.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class Size(msgspec.Struct, frozen=True, gc=False):
    tokens: int  # an estimate, for the context window
    bound: int  # no tokenizer makes more than this, for the budget


def measure(text: str) -> Size:
    """About 3.5 ASCII characters make a token, and each Chinese character is one."""
    length = len(text)
    if text.isascii():
        return Size((length * 2 + 6) // 7, length)
    size = len(text.encode())
    wide = (size - length + 1) // 2
    return Size(((length - wide) * 2 + 6) // 7 + wide, size)


def is_longer(text: str, tokens: int) -> bool:
    """Without reading all of a long text."""
    return len(text) * 2 > tokens and measure(text[: tokens * 4 + 4]).tokens > tokens


def head(text: str, tokens: int) -> str:
    """A start of the text that has at most this many tokens."""
    text = text[: max(tokens, 0) * 7 // 2]
    while text and (size := measure(text).tokens) > tokens:
        text = text[: len(text) * tokens // size]
    return text


def shorten(text: str, tokens: int, call_id: str) -> str:
    """The start and the end of a result, around a marker that says how to read the rest."""
    start = head(text, tokens * 4 // 5)
    end = head(text[: -tokens - 1 : -1], tokens // 5)[::-1]
    marker = f'read_result(call_id="{call_id}", offset={len(start)})'
    left_out = len(text) - len(start) - len(end)
    shortened = f"{start}\n[{left_out} characters left out. To read them: {marker}]\n{end}".strip()
    return shortened if is_longer(text, measure(shortened).tokens) else text


def encodable(text: str) -> str:
    """Without lone surrogates, which file names can hold and UTF-8 cannot."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: f"\\u{ord(match[0]):04x}", text.replace("\r\n", "\n"))


def plain(text: str) -> str:
    """Without differences of letter case, character width and spacing."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def one_line(text: str, width: int) -> str:
    line = " ".join(text[: width * 4].split())
    return printable(line if len(line) <= width >= len(text) / 4 else line[: width - 1] + "…")


def format_call(name: str, arguments: dict[str, Any]) -> str:
    """The whole call on one line, such as: send_refund(order_id="A1", amount=149)"""
    pairs = (
        f"{key if key.isidentifier() else _spell(key)}={_spell(value)}"
        for key, value in arguments.items()
    )
    return printable(f"{name}({', '.join(pairs)})")


def _spell(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
