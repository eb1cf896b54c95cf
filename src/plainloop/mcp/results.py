"""From an MCP server's result to what a tool returns or raises."""

import base64
import contextlib
import json
import re
from typing import Any

from mcp import types

from plainloop._util.redaction import redact
from plainloop.errors import ToolError
from plainloop.messages import Media

# How servers report that a request of their own got no clear answer. A match only adds caution.
_BROKE_OFF = re.compile(
    r"timed.?out|(read|request|gateway).?time-?out|timeout(error|exception)|deadline.exceeded|超时"
    r"|ECONNRESET|socket hang up|connection (was )?(reset|aborted|closed|lost)|disconnected"
    r"|bad gateway|internal server error|service unavailable"
    r"|(HTTP|status|status.code)\W{0,3}5\d\d\b",
    re.IGNORECASE,
)
_TEXT_TYPE = re.compile(r"text/|application/([\w.-]+\+)?(json|xml|(x-)?yaml)\b", re.IGNORECASE)


class ServerError(Exception):
    """A server failed a write, without saying that nothing happened."""


def read_result(result: types.CallToolResult, *, read_only: bool) -> str | list[str | Media]:
    """Return a result's text and media, or raise its error."""
    parts = [_read_block(block) for block in result.content]
    texts = [part for part in parts if isinstance(part, str) and part]
    media = [part for part in parts if isinstance(part, Media)]
    structured = result.structured_content
    if structured is not None and not _repeats(structured, texts):
        texts.append(json.dumps(structured, ensure_ascii=False))
    text = redact("\n".join(texts))
    if result.is_error:
        raise _error_for(text or "The tool failed, and gave no reason.", read_only)
    return [text, *media] if media else text


def _error_for(text: str, read_only: bool) -> Exception:
    """Choose an error's kind. Servers set isError for any exception, even after the effect."""
    if read_only:
        return ToolError(text)
    return ConnectionAbortedError(text) if _BROKE_OFF.search(text) else ServerError(text)


def _repeats(structured: Any, texts: list[str]) -> bool:
    """Tell whether the texts hold the same data, as the protocol recommends that they do."""
    values = [_parse_or_keep(text) for text in texts]
    if structured in values:
        return True
    # The SDK wraps what is not an object, and gives each item of a list a text of its own.
    wrapped = [{"result": each} for each in (*texts, *values, texts, values)]
    return bool(texts) and structured in wrapped


def _parse_or_keep(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _read_block(block: types.ContentBlock) -> str | Media:
    content = block.resource if block.type == "resource" else block
    if isinstance(content, types.TextContent | types.TextResourceContents):
        return content.text
    if isinstance(content, types.ResourceLink):
        link = f"{content.name}: {content.uri}"
        return f"{link} ({content.description})" if content.description else link
    data = content.blob if isinstance(content, types.BlobResourceContents) else content.data
    with contextlib.suppress(ValueError):  # the call succeeded, even if no model takes its data
        if _TEXT_TYPE.match(content.mime_type or ""):
            return base64.b64decode(data).decode("utf-8-sig")
        return Media(base64.b64decode(data), content.mime_type or "")
    return f"[Data of type {content.mime_type}, which cannot be shown.]"
