"""The time in a zone. Windows has no zone table of its own, so there `tzdata` supplies one."""

import functools
import re
import zoneinfo
from datetime import datetime, timedelta, timezone, tzinfo

from plainloop.errors import ToolError
from plainloop.tools.tool import tool

_OFFSET = re.compile(r"(?:utc|gmt)?_?([+-])(1[0-4]|0?\d)(?::?([0-5]\d))?")
_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")


@tool(read_only=True)
def current_time(zone: str = "") -> str:
    """Get the date, time and weekday now. Use it for "today" or "now". Fails on an unknown zone.

    Args:
        zone: An IANA time zone, such as "Asia/Shanghai". Leave it out for local time.
    """
    now = datetime.now().astimezone() if not zone.strip() else datetime.now(_zone(zone))
    return f"{now.isoformat(' ', 'seconds')}, {_WEEKDAYS[now.weekday()]}, {now.tzinfo}"


def _zone(name: str) -> tzinfo:
    key = name.strip().lower().replace(" ", "_")
    if offset := _OFFSET.fullmatch(key):
        distance = timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0))
        return timezone(distance if offset[1] == "+" else -distance)
    if key not in _zones():
        raise ToolError('Unknown zone. Give an IANA name such as "Europe/Paris", or "UTC+8".')
    return zoneinfo.ZoneInfo(_zones()[key])


@functools.cache
def _zones() -> dict[str, str]:
    """Index the zones by name in lower case, and by city alone."""
    names = sorted(zoneinfo.available_timezones())
    cities = {name.rpartition("/")[2].lower(): name for name in names}
    china = dict.fromkeys(("beijing", "asia/beijing", "北京", "上海"), "Asia/Shanghai")
    return cities | china | {name.lower(): name for name in names}
