"""Runs, escalations and spend over a range of days, as columns on a scale."""

import math
from collections import Counter
from datetime import date, timedelta
from typing import NamedTuple

from plainloop.journal.overview import DayTotal

MAX_COLUMNS = 92  # a longer range has several days in a column


class Column(NamedTuple):
    first: date
    last: date
    figures: Counter[str]  # runs, escalations, cents, unpriced, and the runs of each status


class Chart(NamedTuple):
    columns: list[Column]
    total: Counter[str]

    def scale(self, figure: str) -> float:
        """Choose a round number for the top of the axis, whose half is round as well."""
        most = max(column.figures[figure] for column in self.columns)
        if most <= 0 or (figure != "cents" and most <= 2):
            return 2
        power = 10.0 ** math.floor(math.log10(most))
        return next(power * step for step in (1, 2, 4, 6, 8, 10) if power * step >= most)


def chart_of(days: list[DayTotal], first: date, last: date) -> Chart:
    length = (last - first).days + 1
    width = math.ceil(length / MAX_COLUMNS)
    columns = []
    for offset in range(0, length, width):
        end = min(offset + width, length) - 1
        columns.append(Column(first + timedelta(offset), first + timedelta(end), Counter()))
    total = Counter[str]()
    for day in days:
        figures = {
            "runs": day.runs,
            "escalations": day.escalated,
            "cents": day.cents,
            "unpriced": day.unpriced,
            day.status: day.runs,
        }
        columns[min(day.day, length - 1) // width].figures.update(figures)
        total.update(figures)
    return Chart(columns, total)
