"""Reading, measuring, shortening and safely showing text."""

import hashlib
import json
import os
import re
import unicodedata
from pathlib import Path
from typing import Any

import msgspec

from plainloop.errors import SetupError

# Control characters drive terminals, and direction marks make a call read as another.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class Size(msgspec.Struct, frozen=True, gc=False):
    tokens: int  # an estimate, for the context window
    bound: int  # no tokenizer makes more than this, for the budget


def read_text(file: str | os.PathLike[str]) -> str:
    """Read a UTF-8 file, with or without a byte-order mark. Line endings stay as they are."""
    try:
        return Path(file).read_bytes().decode("utf-8-sig")
    except OSError as error:
        raise SetupError(f"Cannot read {file} ({error.strerror}): check the path.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{file} is not UTF-8 text (line {line}): save it as UTF-8.") from error


def measure(text: str) -> Size:
    """Estimate a text's tokens: one for 3.5 ASCII characters, or for a Chinese character."""
    length = len(text)
    if text.isascii():
        return Size((length * 2 + 6) // 7, length)
    size = len(text.encode())
    wide = (size - length + 1) // 2
    return Size(((length - wide) * 2 + 6) // 7 + wide, size)


def is_longer(text: str, tokens: int) -> bool:
    """Tell whether a text has more tokens than this, without reading all of a long one."""
    return len(text) * 2 > tokens and measure(text[: tokens * 4 + 4]).tokens > tokens


def head(text: str, tokens: int) -> str:
    """Return a start of the text that has at most this many tokens."""
    text = text[: max(tokens, 0) * 7 // 2]
    while text and (size := measure(text).tokens) > tokens:
        text = text[: len(text) * tokens // size]
    return text


def shorten(text: str, tokens: int, call_id: str) -> str:
    """Keep a result's start and end, around a marker that says how to read the rest."""
    start = head(text, tokens * 4 // 5)
    end = head(text[: -tokens - 1 : -1], tokens // 5)[::-1]
    marker = f'read_result(call_id="{call_id}", offset={len(start)})'
    left_out = len(text) - len(start) - len(end)
    shortened = f"{start}\n[{left_out} characters left out. To read them: {marker}]\n{end}".strip()
    return shortened if is_longer(text, measure(shortened).tokens) else text


def encodable(text: str) -> str:
    """Escape lone surrogates, which file names can hold and UTF-8 cannot."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def printable(text: str) -> str:
    """Escape the characters that drive a terminal or reorder text."""
    return _UNPRINTABLE.sub(lambda match: f"\\u{ord(match[0]):04x}", text.replace("\r\n", "\n"))


def plain(text: str) -> str:
    """Normalize letter case, character width and spacing."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def one_line(text: str, width: int) -> str:
    """Fit a text on one printable line of at most this width."""
    line = " ".join(text[: width * 4].split())
    fits = len(line) <= width and len(text) <= width * 4
    return printable(line if fits else line[: width - 1] + "…")


def format_call(name: str, arguments: dict[str, Any]) -> str:
    """Format a whole call on one line, such as: send_refund(order_id="A1", amount=149)"""
    pairs = (
        f"{key if key.isidentifier() else _to_json(key)}={_to_json(value)}"
        for key, value in arguments.items()
    )
    return printable(f"{name}({', '.join(pairs)})")


def _to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
