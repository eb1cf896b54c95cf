"""Telling the current date in instructions from a date that somebody wrote there."""

import re
from datetime import date, timedelta

_MONTHS = [
    "january", "february", "march", "april", "may", "june",
    "july", "august", "september", "october", "november", "december",
]  # fmt: skip
_WEEKDAYS = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"]


def _whole_or_short(names: list[str]) -> str:
    return rf"(?<![a-z])(?:{'|'.join([*names, *(name[:3] for name in names)])})(?![a-z])"


_MONTH = _whole_or_short(_MONTHS)
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_PART = "|".join(
    [
        r"\d{4} ?[-/.年] ?\d\d? ?[-/.月] ?\d\d?(?: ?[日号])?",
        r"\d\d?[-/.]\d\d?[-/.](?:\d{4}|\d\d)",
        r"(?:\d\d)?\d\d[01]\d[0-3]\d(?!\d)",
        r"\d{4} ?年 ?\d\d? ?月",
        r"\d\d? ?月 ?\d\d? ?[日号]",
        r"\d{4}-[01]\d(?!\d)",
        rf"{_MONTH}\.? +\d{{4}}",
        rf"{_DAY}[ -](?:of )?{_MONTH}(?:[ ,-]+\d{{4}})?",
        rf"{_MONTH}\.? +{_DAY}(?:,? \d{{4}})?",
        r"\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[ap]m)?(?:z|[-+]\d\d:?\d\d)?(?: \d{4})?",
        r"\d\d?[时点]\d\d?分(?:\d\d?秒)?",
        _whole_or_short(_WEEKDAYS),
        "(?:星期|周)[一二三四五六日天]",
    ]
)
# A date, a time and a weekday, in any combination.
_MOMENT = re.compile(
    rf"(?<!\d)((?:{_PART})(?:(?:[t ,(（，]{{0,2}}| at | on |,? the )(?:{_PART}))*)", re.I
)
_INTRODUCTION = re.compile(
    r"(\btoday('s \w+)?|\bnow|\bcurrent(ly| (date|time|day|month)[\w /]{0,12})|\bit is"
    r"|(^|[.。\n] ?|\bthe )[<*]*(date|time|日期)|今天的?|今日|现在|当前)(日期|时间)?"
    r"( ?\(\w+\))?( is|是|为)?[\s:：=(（*\">]*$",
    re.I,
)


def with_recorded_clock(recorded: str, today: str) -> str:
    """Put the recorded date and time into today's instructions, wherever they read the clock.

    Any other date stays, so that a changed deadline is still a difference.
    """
    if recorded == today:
        return today
    recorded_lines: dict[tuple[str, ...], list[list[str]]] = {}  # by the text around their dates
    for line in recorded.split("\n"):
        pieces = _MOMENT.split(line)
        recorded_lines.setdefault(tuple(pieces[::2]), []).append(pieces)
    lines = []
    for line in today.split("\n"):
        pieces = _MOMENT.split(line)
        if alike := recorded_lines.get(tuple(pieces[::2])):
            then = alike.pop(0)
            for index in range(1, len(pieces), 2):
                if _INTRODUCTION.search(pieces[index - 1][-40:]) or _is_today(pieces[index]):
                    pieces[index] = then[index]
        lines.append("".join(pieces))
    return "\n".join(lines)


def _is_today(moment: str) -> bool:
    """Tell whether it names the present day in some time zone, in any order of its parts."""
    numbers = [int(digits) for digits in re.findall(r"\d+", moment)]
    for day in (date.today() + timedelta(days=shift) for shift in (-1, 0, 1)):
        is_spelt = _MONTHS[day.month - 1][:3] in moment.lower()
        wanted = [day.year, day.day] if is_spelt else [day.year, day.month, day.day]
        if sorted(wanted) == sorted(numbers[: len(wanted)]) or f"{day:%Y%m%d}" in moment:
            return True
        if is_spelt and numbers[:1] == [day.day] and numbers[-1] == day.year:  # as ctime has it
            return True
    return False
