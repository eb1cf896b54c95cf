"""What an error from a provider means. The body overrides the status."""

import re
import time
from collections.abc import Mapping
from typing import Any

import msgspec

from plainloop._util.redaction import redact
from plainloop._util.text import one_line
from plainloop.errors import FailureKind, ModelError

_OVERFLOW = re.compile(
    r"context_length_exceeded|exceeds the context window|prompt is too long|maximum context length"
    r"|input token count.{0,80}exceeds the maximum|maximum prompt length|too large for model with"
    r"|reduce the length of the messages|exceeded model token limit|context window exceeds limit"
    r'|range of input length should be|prompt ?超长|"code":"?1261\b|available context size'
    r"|greater than the context length|context.{0,20}too long|request_too_large"
    r"|exceeds? (?:the )?context limit|context_window_exceeded",
    re.IGNORECASE,
)
_WINDOW = re.compile(
    r"(?:maximum (?:context|prompt) length is|tokens >|should be \[1,|context size \(|token limit:"
    r"|context limit: \d+ \+ \d+ >|model with)"
    r" ?(\d{3,8})",
    re.IGNORECASE,
)
# A per-minute throttle that calls itself a quota.
_THROTTLE = re.compile(r"#token-limit|retry in [\d.]+m?s|retryDelay", re.IGNORECASE)
_EXHAUSTED = re.compile(
    r"insufficient[_ ](?:quota|balance)|credit_balance|spend_limit|exceeded your current quota"
    r'|"code":"?(?:1113|1301|1304|1308|1309|1310)\b|arrearage|余额不足'
    r"|exceeded_current_quota|billing_hard_limit",
    re.IGNORECASE,
)
_DAILY = re.compile(r"per ?day|limit: 0\b", re.IGNORECASE)
_PASSING = re.compile(
    r"overload|rate.?limit|slow_down|server_error|api_error|internal|unavailable|time[d ]*out"
    r'|try again|temporar|tool_use_failed|"code":"?(?:1302|1305)\b',
    re.IGNORECASE,
)
_STATED_WAIT = re.compile(r'(?:(?:retry|try again) in |"retryDelay":")(\d+(?:\.\d+)?)s')
_REMEDY = {
    401: " Check the API key.",
    404: " Check the model's name and base_url; for a Chat Completions server, use no prefix.",
}
_STATUS_IN_BODY = re.compile(r'"(?:code|status)":"?([45]\d\d)\b')


def classify(status: int, body: bytes, headers: Mapping[str, str] | None = None) -> ModelError:
    """The error for a failed response, or for an error inside a 200 or a stream."""
    try:
        parsed = msgspec.json.decode(body)
        text, message = msgspec.json.encode(parsed).decode(), _message(parsed)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        text = message = body.decode(errors="replace")
    text = text[:20_000]
    if status == 200 and (inner := _STATUS_IN_BODY.search(text)):
        status = int(inner[1])
    wait = _retry_after(headers or {}, text)

    kind: FailureKind
    if _OVERFLOW.search(text) or status == 413:
        kind = "overflow"
    elif _EXHAUSTED.search(text):
        kind = "transient" if _THROTTLE.search(text) and not _DAILY.search(text) else "fatal"
    elif (advice := (headers or {}).get("x-should-retry")) in ("true", "false"):
        kind = "transient" if advice == "true" else "fatal"
    elif status == 200 or "tool_use_failed" in text:
        kind = "transient" if _PASSING.search(text) else "fatal"
    else:
        passing = status in (408, 409, 429) or status >= 500 or (status == 402 and wait is not None)
        kind = "transient" if passing else "fatal"
    window, remedy = _WINDOW.search(text), _REMEDY.get(status, "")
    return ModelError(
        f"The provider answered {status}: {one_line(redact(message), 500)}{remedy}",
        kind,
        billed=status in (408, 504, 524),  # a gateway gave up, but the model may have gone on
        retry_after=wait,
        window=int(window[1]) if window and kind == "overflow" else None,
    )


def _message(parsed: Any) -> str:
    match parsed:
        case [first, *_] | {"error": dict() | str() as first} | {"message": first}:
            return _message(first)
    return parsed if isinstance(parsed, str) else msgspec.json.encode(parsed).decode()


def _retry_after(headers: Mapping[str, str], text: str) -> float | None:
    from email.utils import parsedate_to_datetime

    stated = _STATED_WAIT.search(text)
    millis, after = headers.get("retry-after-ms", ""), headers.get("retry-after", "")
    for value, unit in ((millis, 0.001), (after, 1), (stated[1] if stated else "", 1)):
        if re.fullmatch(r"\d+(\.\d+)?", value):
            return float(value) * unit
    try:
        return max(parsedate_to_datetime(after).timestamp() - time.time(), 0)
    except ValueError:
        return None
