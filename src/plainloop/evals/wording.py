"""What a tool's name and description say about it, in English or Chinese."""

import re
from typing import Any

from plainloop._util.text import measure
from plainloop.messages import Json
from plainloop.tools.tool import Tool


def _words(english: str, chinese: str) -> re.Pattern[str]:
    # Not \b, which does not part a Latin letter from a Chinese one.
    return re.compile(rf"(?<![a-z])({english})(?![a-z])|{chinese}", re.IGNORECASE)


_USE = _words(r"use[d]?|useful|call (it|this|\w+ first)", "用于|用来|适用|适合|使用|调用")
_WHEN = _words(
    r"when(ever)?|before|after|once|first|prefer|instead"
    r"|if (the user|the customer|you|asked)|for (any|questions)|only (if|for)",
    "(?<![小超同临])时(?![间区刻长段])|之前|之后|先|可用",
)
_FAILS = _words(
    r"fail\w*|errors?|raises?|throws?|refuse[sd]?|reject\w*|cannot|not found|times? out"
    r"|(returns?|gives?|is|are) (an? )?(none|null|nothing|empty|false)|always succeeds",
    "失败|错误|报错|出错|异常|抛出|拒绝|无法|不存在|找不到|未找到|查不到|返回空|为空|超时",
)
_DATE = _words(r"date|day|datetime|time|timestamp|deadline|birthday|since|until", "日期|时间|生日")
_FORMAT = _words(r"yy(yy)?|hh|iso|rfc|unix|epoch|cron", r"\d+[-/:年.]\d|\d{8}|年月日|时间戳")
_MEASURE = _words(
    r"amount|price|cost|fee|balance|salary|budget|weight|height|width|length|distance|size|speed"
    r"|duration|timeout|delay|interval|temperature|time",
    "金额|价格|费用|余额|预算|重量|高度|宽度|长度|距离|速度|时长|温度",
)
_UNIT = _words(
    r"(cent|dollar|euro|pound|unit|\w*second|sec|minute|hour|day|week|month|year|\w*met(er|re)"
    r"|mile|\w*gram|\w*byte|char|character|word|token|line|row|item|result|pixel|degree)s?"
    r"|yuan|fen|yen|usd|eur|gbp|cny|rmb|jpy|currency|ms|[kcm]m|kg|lbs?|[kmg]i?b|px|inch(es)?|feet"
    r"|celsius|fahrenheit|kelvin|percent|number of|how many|in [a-z]{1,2}",
    "[%$€£¥°℃元秒米克斤吨]|(?<![部区])分|[天条个]数|[（(以按][天条个]|单位|小时|公里|字节|字符|摄氏|华氏|人民币|币种",
)
_WRITES = _words(
    r"(send|delete|remove|drop|write|create|update|insert|save|refund|pay|charge|transfer|book"
    r"|cancel|publish|post|submit|upload|deploy|execute|modify|edit|buy|reply|forward|issue)s?",
    "发送|删除|写入|创建|新建|更新|修改|保存|退款|退还|支付|转账|预订|取消|发布|提交|上传|下单",
)
_MOVES_MONEY = _words(
    r"(refund|pay|payout|charge|reimburse|withdraw|remit|disburse|purchase|buy)s?"
    r"|(send|make|create|issue|process|capture|add|apply|grant|transfer|wire)s? (\w+ ){0,2}"
    r"(payment|money|fund|transfer|credit(?! card)|deposit)s?",
    "退款|退费|退钱|支付|付款|扣款|扣费|打款|转账|汇款|提现|充值|赔付",
)
_AMOUNT = _words(r"amount|cents", "金额")
_PASSES_ON = _words(r"(transfer|wire|credit|debit|deposit|bill)s?", "划转")
_ABOUT_MONEY = _words(
    r"(set|update|change|modify|edit|delete|remove|notify|email|log|tag|mark|draft)s?",
    "设置|修改|更新|删除|通知|标记",
)
_KEEPS = _words(r"(add|append|save|remember|record)s?", "添加|追加|保存|记")
_NOTES = _words(r"memos?|notes?|reminders?|preferences?|preferred", "备忘|笔记|便签|偏好|常用")
_READS = _words(
    r"(get|list|look|lookup|search|find|read|fetch|check|query|count|show|view|return|calculate"
    r"|compute|convert|parse|format|describe|summari[sz]e|classify|estimate)s?",
    "查|搜索|检索|获取|读取|列出|返回|计算|统计",
)
_OUTSIDE = _words(
    r"web|webpages?|websites?|internet|scrapes?|crawls?|browses?|inbox|mailbox|rss|tweets?|e?mails"
    r"|(customer|user|product) (reviews|comments)"
    r"|(read|fetch|open|download)(e?s)? (\w+ ){0,2}(e?mail(?! address)|url)",
    "网页|网站|联网|互联网|抓取|爬取|收件箱|邮件(?!地址)|评论",
)


def _spaced(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[_.-]", " ", name)


def _opening(tool: Tool) -> str:
    return re.split(r"\.\s|。|\n\n", tool.description.strip())[0]


def lacking(tool: Tool) -> list[str]:
    """List which of the three things its description does not say."""
    clauses = re.split(r"[.;!?,]\s|[。；！？，]|\n\n", tool.description)
    says = {
        "what it does": measure(tool.description).tokens >= 4,
        # "Fails when it is unknown" is about failing, and not about when to use the tool.
        "when to use it": any(
            _USE.search(each) or (_WHEN.search(each) and not _FAILS.search(each))
            for each in clauses
        ),
        "how it fails": _FAILS.search(tool.description),
    }
    return [what for what, said in says.items() if not said]


def parameters(tool: Tool) -> dict[str, Json]:
    """Give each parameter's schema, with what it refers to and its alternatives folded in."""
    definitions = tool.schema.get("$defs", {})

    def folded(schema: Any) -> Json:
        own = schema if isinstance(schema, dict) else {}
        found = dict(definitions.get(str(own.get("$ref")).rpartition("/")[2], {}))
        for each in reversed(own.get("anyOf") or own.get("oneOf") or own.get("allOf") or []):
            found |= folded(each)
        return found | own

    return {name: folded(schema) for name, schema in tool.schema.get("properties", {}).items()}


def is_described(schema: Json) -> bool:
    fields = list(schema.get("properties", {}).values())
    inside = fields and all(isinstance(f, dict) and f.get("description") for f in fields)
    return bool(str(schema.get("description", "")).strip() or inside)


def lacks_format(tool: Tool, name: str, schema: Json) -> str | None:
    if schema.keys() & {"format", "pattern", "enum", "const"}:
        return None
    words = _spaced(name)
    said = f"{words} {schema.get('description', '')}"
    if schema.get("type") == "string" and not re.search("zone|时区", said):
        opening = " ".join(str(schema.get("description", "")).split()[:3])[:20]
        is_date = _DATE.search(f"{words} {opening}") or words.endswith(" at")
        if is_date and not _FORMAT.search(f"{said} {tool.description}"):
            return "a format, such as YYYY-MM-DD"
    if schema.get("type") in ("integer", "number") and _MEASURE.search(words):
        has_unit_parameter = re.search("unit|currency|单位|币种", " ".join(parameters(tool)))
        if not (_UNIT.search(f"{said} {tool.description}") or has_unit_parameter):
            return "a unit, such as cents or seconds"
    return None


def looks_like_a_write(tool: Tool) -> bool:
    name, opening = _spaced(tool.name), _opening(tool)
    if tool.read_only:  # the mark is believed, unless both name and description deny it
        named = _WRITES.search(name) and not _READS.search(name)
        return bool(named and (_WRITES.match(opening) or not opening))
    if _READS.match(name):
        return bool(re.search(" (and|or) ", name) and _WRITES.search(name))
    return bool(_WRITES.search(name) or not _READS.match(opening))


def moves_money(tool: Tool) -> bool:
    name, opening = _spaced(tool.name), _opening(tool)
    if tool.read_only or not looks_like_a_write(tool) or _ABOUT_MONEY.match(name):
        return False
    has_amount = _AMOUNT.search(_spaced(" ".join(parameters(tool))))
    named = _MOVES_MONEY.search(name) or (has_amount and _PASSES_ON.search(name))
    return bool(named or _MOVES_MONEY.match(opening))


def naming_parameter(tool: Tool) -> str | None:
    """Guess which parameter names the effect of a call, such as order_id."""
    names = list(parameters(tool))
    ids = (name for name in names if re.search(r"\b(id|no|number)$|号$", _spaced(name), re.I))
    return next(ids, names[0] if names else None)


def only_keeps_a_note(tool: Tool) -> bool:
    """Tell whether it keeps a memo or a preference, where an approval would be a nuisance."""
    name, opening = _spaced(tool.name), _opening(tool)
    risky = _WRITES.search(_KEEPS.sub("", f"{name} {opening}"))
    return bool(_KEEPS.search(name) and _NOTES.search(f"{name} {opening}") and not risky)


def brings_outside_text(tool: Tool) -> bool:
    name, opening = _spaced(tool.name), _opening(tool)
    if _WRITES.match(name) or (_WRITES.search(opening[:10]) and not _READS.match(opening)):
        return False
    return bool(_OUTSIDE.search(f"{name}. {opening}") or {"url", "urls"} & parameters(tool).keys())
