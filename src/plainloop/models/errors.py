"""What an error from a provider means, and what it teaches. The body overrides the status."""

import hashlib
import json
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from plainloop._util.http import ErrorResponse
from plainloop._util.redaction import redact
from plainloop._util.text import measure, one_line
from plainloop.errors import FailureKind, ModelError
from plainloop.messages import Json, Message, Request, measure_message
from plainloop.models.formats import prompted
from plainloop.models.formats.base import Wire
from plainloop.models.providers import MCT, NO_SIGNATURE, RESPONSES, SHORT_ID

MIN_CAP = 256
PDF = "application/pdf"
_PASSING_STATUSES = (408, 409, 429, 498)  # the last is Groq's, for no capacity


def _pattern(*choices: str) -> re.Pattern[str]:
    return re.compile("|".join(choices), re.IGNORECASE)


# An overflow is known by a code, by a word for the prompt's size near a word for excess, or by
# its numbers alone: see `_window_by_numbers`.
_OVERFLOW_CODE = _pattern(
    r"context_(length|window)_exceeded|request_too_large|exceed_context_size",
    r'"code":"?1261\b|maximum (context|prompt) length|reduce the length of the messages',
    r"range of input length should be|too many (\w+ )?tokens in (the )?(request|prompt|input)",
    r"prompt is too long|exceeds? (the|this) (model's )?context (window|length)",
    r"more than max tokens allowed|max_tokens must be at least 1, got -|too many total text bytes",
    r"(request|payload|body) (is )?too (long|large)",
)
_SIZE = (
    r"(context|prompt|input|messages?\b|conversation|(total|message|many|model)[ _]tokens?|seq_len"
    r"|max_model_len|token (count|limit)|输入|上下文|长度|入力|トークン|コンテキスト"
    r"|입력|토큰|컨텍스트|контекст)"
)
_EXCESS = (
    r"(exceed|too (long|large|big|many)|(longer|larger|greater) than|less than or equal|overflow"
    r"|must be <=|(not|cannot) fit|超|过长|太长|長すぎ|초과|너무 깁|превыш)"
)
_TOO_LONG = _pattern(f"{_SIZE}.{{0,80}}{_EXCESS}", f"{_EXCESS}.{{0,80}}{_SIZE}")
_OTHER_LIMIT = _pattern(
    r"rate.?limit|quota|per (min|day)",
    r"pixel|dimension|image (size|exceeds)|tools?[.\[]|\.(name|id|call_id)\b",
    r"too many (requests|images)|temperature|top_[pk]|budget_tokens|prompt_cache_key|moderation",
)
_WINDOW = _pattern(
    r"(?:maximum (?:context|prompt) length (?:is|of)|tokens >|should be \[1,|token limit:"
    r"|(?:context (?:size|length|window)|max_seq_len|tokens allowed) \(|model with"
    r"|context limit: \d+ \+ \d+ >|\"n_ctx\":|max size:|tokens allowed|tokens` must be <=)"
    r" ?(\d{1,3}(?:,\d{3})+|\d{3,8})"
)
_NUMBER = re.compile(r"(?<![A-Za-z0-9_.-])(?:\d{1,3}(?:,\d{3})+|\d{3,8})(?![A-Za-z0-9_-]|\.\d)")
_CAP_NAME = _pattern(
    r"max_?(completion_|output_?|new_)?tokens",
    r"max(imum)? (output )?tokens (must|should|>|you requested)",
)
_CAP_EXCESS = _pattern(
    r"too (large|high|big)|exceed|less than|not be greater|at most|range|maximum|<=|范围|超",
    r"tokens > \d|between \d|be in \[|can only afford",
)
_TOKENS_A_MINUTE = _pattern(r"too large.*per min.*limit:? (\d+), requested:? (\d+)")

# A per-minute throttle that calls itself a quota.
_THROTTLE = _pattern(r"#token-limit|retry in [\d.]+m?s|retryDelay")
_EXHAUSTED = _pattern(
    r"insufficient[_ ](quota|balance|credit|funds)|credit.balance|spend_limit|usage_limit",
    r'"code":"?(1113|1304|1308|1309|131[013-9]|132[01])\b|arrearage|余额不足',
    r"exceeded[_ ](your )?current[_ ]quota|billing_(hard_limit|not_active)",
    r"spending (limit|cap)|(daily|weekly|monthly) (usage )?(limit|quota)|models-per-day",
    r"budget(_| has been )exceeded|ExceededBudget",
)
_RATE_LIMIT = _pattern(r'rate.?limit|too.many.requests|throttl|"code":"?1302\b')
_DAILY = _pattern(r"per.?day|daily|limit: 0\b")
_FILTERED = _pattern(r'"code":"?1301\b|content_filter|moderation|flagged|data_?inspection')
_PASSING = _pattern(
    r"overload|rate.?limit|slow_down|server_error|api_error|internal|unavailable|time[d ]*out",
    r'try again|temporar|"code":"?(1302|1305)\b',
    r"disconnect|connection (lost|reset|closed|error)|can retry|capacity|繁忙|稍后",
)
# The model wrote what the server could not parse. Another try is another sample.
_BAD_SAMPLE = _pattern(r"tool_use_failed|output_parse_failed|json_validate_failed")
# An error may quote what the model wrote, and those words say nothing of the error.
_QUOTED_OUTPUT = re.compile(r'"failed_generation":"(?:[^"\\]|\\.)*+"')
_UNKNOWN_MODEL = _pattern(
    r"model.{0,80}(not.(found|exist)|decommissioned|deprecated|retired)",
    r"(invalid|unknown|unsupported|not a valid).model|supported api model names|模型不存在",
)
_BAD_SETUP = _pattern(r"api.?key|authentication|invalid schema for function|input_schema")
_STATED_WAIT = _pattern(
    r'(?:(?:retry|try again) (?:in|after) |"retryDelay":")'
    r"(?:(\d+)h)?(?:(\d+)m)?(\d+(?:\.\d+)?) ?(ms|s)"
)
_STATUS_IN_BODY = re.compile(r'"(?:code|status)":"?([45]\d\d)\b')
_NOT_WORDS = _pattern(r"(?s:<(style|script)\b.*?(</\1>|\Z))", r"<[^<>]*>")  # of a web page
_REMEDY = {
    **dict.fromkeys((301, 302, 307, 308), " Redirects are not followed: correct base_url."),
    401: " Check the API key.",
    404: " Check the model's name and base_url; for a Chat Completions server, use no prefix.",
}

_NO_TOOL_SUPPORT = _pattern(
    r"(not|n't) support(s|ed)? (tool(?!.choice)|function)|不支持.{0,4}(工具|函数|tool|function)",
    r"(tools?|(tool|function).(call\w*|use))\W? (is|are) not (\w+ )?(supported|enabled)",
    r"enable-auto-tool-choice|requires --jinja|no endpoints found that support tool",
    r"argument supplied: tools",
)
_STALE_REASONING = _pattern(r"different conversation|invalid .?signature|encrypted.content")
_MUST_ALTERNATE = _pattern(
    r"alternat|(successive|consecutive) (user|assistant|messages)|first message must",
    r"system message must be at the beginning|must start with a user",
    r"immediately after a user turn|role .?system.? after role",
)
_BAD_SCHEMA = _pattern(
    r"(invalid|flavored|unsupported) (\w+ ){0,2}schema|schema (is invalid|conversion failed)",
    r"function_?declarations|function\.parameters|tools\S*\.parameters|input_?schema",
    r"items: missing field|(parse|compile) grammar",
)
_NO_SYSTEM_ROLE = _pattern(
    r"system (role|message|prompt).{0,20}not supported|(not|n't) support .?system",
    r"developer instruction is not enabled|only user and assistant roles",
)
_UNSUPPORTED = (
    r"(?=.*(support|unknown variant|(invalid|unknown) (content|part|value)"
    r"|not (allowed|enabled)|不支持))"
)
# What no table can know, such as the model behind a deployment's name, a refusal tells us.
_PROVIDER_OVERRIDES: dict[str, Json] = {
    r"tools with reasoning_effort are not supported": RESPONSES,
    r"use .?max_completion_tokens": {"cap": MCT},
    r"^(?!.*max_tokens).*(unrecognized|unknown|extra).*max_completion_tok": {"cap": "max_tokens"},
    r"response_format|text\.format|output_config\.format": {"json_mode": ""},
    r"^(?!.*(tool|function)).*(json.schema|grammar)": {"json_mode": ""},
    r"stream_options": {"stream_usage": False},
    r"prompt_cache_key": {"cache_key": False},
    r"parallel_tool_calls": {"parallel_default": None},
    r"^(?=.*(temperature|top_[pk])).*(support|deprecated|only \S+ is allowed)": {"sampling": False},
    r"support.{0,10}tool_choice|tool_choice.{0,30}support": {"tool_choice": False},
    r"(call.?ids?|tool_use\.id|calls\[\d+\]\.id)\b.*(length|pattern)": {"call_id": SHORT_ID},
    r"reasoning_content.*(passed back|missing)": {"needs_reasoning": " "},
    r"messages.*reasoning.*(unsupported|not permitted)": {"takes_reasoning": False},
    r"missing a .?thought.?signature": {"needs_signature": NO_SIGNATURE},
    r"property keys should match": {"plain_keys": True},
    r"(function|tool).name.*start with a letter": {"plain_names": True},
    _MUST_ALTERNATE.pattern: {"alternates": True},
    r"role .?user.? after role .?tool": {"user_after_tool": False},
    _NO_SYSTEM_ROLE.pattern: {"system_role": False},
}
# These are learned only from a request that holds such a file, as the words alone are too common.
_NO_PDF = _pattern(rf"^{_UNSUPPORTED}.*(\b(input_)?file\b|\bpdf\b|\bdocument\b)")
_NO_IMAGES = _pattern(
    rf"^(?!.*(format|mime|corrupt)){_UNSUPPORTED}.*(image|vision|multi.?modal|图片)",
    r"not a (multimodal|vlm|vision)|required for image input",
)
_ONLY_TEXT = _pattern(r"content\W? must be a string|only supports? text|取值范围 \['text'\]")


def classify(status: int, body: bytes, headers: Mapping[str, str] | None = None) -> ModelError:
    """Make the error for a failed response, or for an error inside a 200 or a stream."""
    headers = headers or {}
    text, message = _read(body)
    if status == 200 and (inner := _STATUS_IN_BODY.search(text)):
        status = int(inner[1])
    wait = _retry_after(headers, text)
    exhausted = bool(_EXHAUSTED.search(text))
    unknown_model = bool(_UNKNOWN_MODEL.search(message))

    kind: FailureKind
    if not exhausted and _is_overflow(status, text, message):
        kind = "overflow"
    elif exhausted:
        kind = "transient" if _THROTTLE.search(text) and not _DAILY.search(text) else "fatal"
    elif _FILTERED.search(text) and status < 500 and status != 429:
        kind = "fatal"
    elif (advice := headers.get("x-should-retry")) in ("true", "false"):
        kind = "transient" if advice == "true" else "fatal"
    elif _BAD_SAMPLE.search(text):
        kind = "transient"
    elif status == 200:
        kind = "transient" if _PASSING.search(text) or _RATE_LIMIT.search(text) else "fatal"
    else:
        passing = status in _PASSING_STATUSES or status >= 500
        passing |= status == 402 and wait is not None
        kind = "transient" if passing else "fatal"

    is_too_many = status == 429 or (status == 200 and bool(_RATE_LIMIT.search(text)))
    about_setup = exhausted or unknown_model or _BAD_SETUP.search(message)
    about_request = status in (200, 400, 413, 415, 422, 451) and not about_setup
    window = _WINDOW.search(text) if kind == "overflow" else None
    return ModelError(
        f"The provider answered {status}: {one_line(message, 500)}{_REMEDY.get(status, '')}",
        kind,
        billed=status in (408, 504, 524),  # a gateway gave up, but the model may have gone on
        retry_after=wait,
        rate_limited=kind == "transient" and is_too_many,
        window=int(window[1].replace(",", "")) if window else None,
        blames_prompt=about_request or bool(_FILTERED.search(text)),
    )


def explain(response: ErrorResponse) -> ModelError:
    """Make the error for a response, where the request is not at hand."""
    error = classify(response.status, response.body, response.headers)
    error.billed |= response.billed
    return error


def diagnose(
    response: ErrorResponse, wire: Wire, request: Request, *, may_prompt: bool
) -> ModelError:
    """Make the error for a response to a request, with what it teaches about the next one."""
    error = explain(response)
    if error.billed:
        return error
    _, message = _read(response.body)
    learned = _fit_tokens_a_minute(error, message, request)
    # Servers that run a chat template report its complaints as their own failure.
    if not learned and (error.kind == "fatal" or response.status == 500):
        learned = _lower_cap(message, request) or _adapt(message, wire, request, may_prompt)
    if learned and any(request.learned.get(key) != value for key, value in learned.items()):
        return ModelError(
            str(error), "transient", retry_after=0, window=error.window, learned=learned
        )

    is_unexplained = error.kind == "fatal" and error.blames_prompt
    lacks_window = error.kind == "overflow" and not error.window
    if (is_unexplained or lacks_window) and (window := _window_by_numbers(message, request)):
        error.kind, error.window = "overflow", window
    return error


def names_unknown_model(response: ErrorResponse) -> bool:
    return response.status == 404 or bool(_UNKNOWN_MODEL.search(_read(response.body)[1]))


def reasoning_digest(message: Message) -> str:
    """Return a short name for a message's reasoning state."""
    return hashlib.sha256(msgspec.json.encode(message.reasoning, order="sorted")).hexdigest()[:16]


def _read(body: bytes) -> tuple[str, str]:
    """Return an error's body as compact text, and the provider's words in it. Both hide keys."""
    text = body.decode(errors="replace")
    try:
        parsed = json.loads(text)
        text, message = _QUOTED_OUTPUT.sub("", _compact(parsed)), _message(parsed)
    except (ValueError, RecursionError):
        is_page = text.lstrip()[:9].lower().startswith(("<!doctype", "<html"))
        message = _NOT_WORDS.sub(" ", text) if is_page else text
    return redact(text)[:20_000], " ".join(redact(message)[:20_000].split())[:2000]


def _compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _message(parsed: Any) -> str:
    """Find the words in an error. A gateway's own are followed by those that it passes on."""
    if isinstance(parsed, list) and parsed:
        return _message(parsed[0])
    if not isinstance(parsed, dict):
        return parsed if isinstance(parsed, str) else _compact(parsed)
    label, words = parsed.get("error"), parsed.get("message")
    own = [label] if isinstance(label, dict) else [label, words]
    said = [_message(part) for part in own if part and not isinstance(part, bool)]
    said += _causes(parsed)
    return ": ".join(dict.fromkeys(filter(None, said))) or _compact(parsed)


def _causes(error: Json) -> Iterator[str]:
    """List what an error holds beside its own words."""
    match error:
        case {"metadata": {"raw": str(inner)}}:
            yield _read(inner.encode(errors="replace"))[1]
        case {"metadata": {"raw": dict(inner)}} | {"param": dict(inner)}:
            yield _message(inner)
    for name in ("innererror", "inner_error", "error_description", "errors", "detail", "details"):
        match error.get(name):
            case str(inner):
                yield _read(inner.encode(errors="replace"))[1]
            case [*details] if name == "details":
                yield _violations(details)
            case [*problems] if name == "detail":
                yield _compact([_without_input(problem) for problem in problems])
            case dict() | list() as nested if nested:
                yield _message(nested)


def _without_input(problem: Any) -> Any:
    """Leave out of a validation error its copy of the request."""
    if not isinstance(problem, dict):
        return problem
    return {key: value for key, value in problem.items() if key != "input"}


def _violations(details: list[Any]) -> str:
    """Find which fields were wrong, which Google's errors say only in their details."""
    found = [detail.get("fieldViolations") for detail in details if isinstance(detail, dict)]
    return " ".join(map(_compact, filter(None, found)))


def _is_overflow(status: int, text: str, message: str) -> bool:
    if status == 429 and not re.search(r"context.(length|window)", text, re.IGNORECASE):
        return False
    if status == 413 or _OVERFLOW_CODE.search(text):
        return True
    if status not in (200, 400, 422, 500) or _OTHER_LIMIT.search(message):
        return False
    if re.search(r"deadline|time[d ]*out", message, re.IGNORECASE):  # Go's "context deadline"
        return False
    about_cap = _CAP_NAME.search(message)
    if about_cap and not re.search(r"context|\+|prompt|input (length|tokens)", message):
        return False
    return bool(_TOO_LONG.search(message.replace("Input should", "")))  # as pydantic says of any


def _numbers(message: str) -> list[int]:
    return [int(number.replace(",", "")) for number in _NUMBER.findall(message)]


def _window_by_numbers(message: str, request: Request) -> int | None:
    """Find the window in an error that gives a limit and, above it, about our prompt's size.

    That is an overflow in any wording and in any language.
    """
    numbers = [number for number in _numbers(message) if number >= 1000]
    if len(set(numbers)) != 2 or _OTHER_LIMIT.search(message):
        return None
    tokens = measure(f"{request.instructions}{request.tools}").tokens
    tokens += sum(measure_message(sent).tokens for sent in request.messages)
    window, asked = min(numbers), max(numbers)
    sizes = (tokens, tokens + request.max_output)
    is_our_size = any(size / 2 <= asked <= size * 2 for size in sizes)
    return window if is_our_size and asked != request.max_output else None


def _fit_tokens_a_minute(error: ModelError, message: str, request: Request) -> Json:
    """Learn from a limit on tokens a minute that one request alone passes. It acts as a window."""
    found = _TOKENS_A_MINUTE.search(message)
    if not found:
        return {}
    limit, asked = int(found[1]), int(found[2])
    error.kind, error.window = "overflow", limit
    prompt = asked - request.max_output
    room = (limit - prompt) // 2  # the rest is for the prompt to grow into
    return {"max_output": room} if prompt > 0 and MIN_CAP <= room < request.max_output else {}


def _lower_cap(message: str, request: Request) -> Json:
    """Learn the output limit from a refusal of the cap, or else try a lower one."""
    if not (_CAP_NAME.search(message) and _CAP_EXCESS.search(message)):
        return {}
    below = [number for number in _numbers(message) if MIN_CAP <= number < request.max_output]
    if below:
        return {"max_output": max(below) - ("exclusive" in message)}
    return {"max_output": request.max_output // 2} if request.max_output >= 4096 else {}


def _adapt(message: str, wire: Wire, request: Request, may_prompt: bool) -> Json:
    """Learn a change to the requests from a refusal that names what it cannot take."""
    with_reasoning = [sent for sent in request.messages if wire.own_reasoning(sent)]
    if with_reasoning and _STALE_REASONING.search(message):
        return {"stale_reasoning": reasoning_digest(with_reasoning[-1])}
    if may_prompt and _NO_TOOL_SUPPORT.search(message):
        return {"prompted": True, "overhead": prompted.overhead()}

    row = wire.provider
    attached = {media.mime for sent in request.messages for media in sent.media}
    only_text = _ONLY_TEXT.search(message)
    if PDF in attached and row.pdf and (only_text or _NO_PDF.search(message)):
        return {"pdf": ""}
    if attached - {PDF} and row.images and (only_text or _NO_IMAGES.search(message)):
        return {"images": False}
    for pattern, changes in _PROVIDER_OVERRIDES.items():
        if "json_mode" in changes and not request.output_schema:
            continue
        if row._replace(**changes) != row and re.search(pattern, message, re.IGNORECASE):
            return changes
    if request.tools and _BAD_SCHEMA.search(message):
        plain = {"simple_schemas": True, "plain_keys": True, "plain_names": True}
        return plain | {"bare_schemas": True} if row.simple_schemas else plain
    if may_prompt and _MUST_ALTERNATE.search(message):  # its template has no role for results
        return {"prompted": True, "overhead": prompted.overhead()}
    return {}


def _retry_after(headers: Mapping[str, str], text: str) -> float | None:
    from email.utils import parsedate_to_datetime

    millis, after = headers.get("retry-after-ms", ""), headers.get("retry-after", "")
    for value, unit in ((millis, 0.001), (after, 1)):
        if re.fullmatch(r"\d+(\.\d+)?", value):
            return float(value) * unit
    if stated := _STATED_WAIT.search(text):
        hours, minutes, rest = (float(number or 0) for number in stated.groups()[:3])
        return hours * 3600 + minutes * 60 + (rest / 1000 if stated[4] == "ms" else rest)
    try:
        return max(parsedate_to_datetime(after).timestamp() - time.time(), 0)
    except ValueError:
        return None
