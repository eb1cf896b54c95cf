"""A report as one HTML file, which loads nothing and runs no script."""

from collections.abc import Iterable
from html import escape

from plainloop._util.text import printable
from plainloop.evals.report import Attempt, CaseReport, Report

HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Evaluation</title>
<style>
:root { color-scheme: light dark; font: 16px/1.5 system-ui, sans-serif }
body { max-width: 56rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
th { text-align: left; font-weight: normal; padding-right: 2rem; opacity: .75; white-space: nowrap }
details { border-top: 1px solid #8884; padding: .5rem 0 } summary { cursor: pointer }
pre { white-space: pre-wrap; background: #8882; padding: .75rem; border-radius: 6px }
.pass { color: light-dark(#17692f, #6fd58b) } .fail { color: light-dark(#b3261e, #ff9088) }
</style>"""


def as_html(report: Report) -> str:
    parts = [HEAD, f"<h1>Evaluation {_mark(report.passed)}</h1>", _tag("p", report.verdict())]
    parts += ["<h2>Scores</h2>", _table([("model", report.model or "none"), *report.score_lines()])]
    if report.baseline:
        parts += ["<h2>Against the baseline</h2>", _table(report.baseline.lines())]
    parts += ["<h2>Cases</h2>", *map(_case, sorted(report.cases, key=lambda case: case.passed))]
    return "\n".join([*parts, "</html>\n"])


def _case(case: CaseReport) -> str:
    attempts = "".join(map(_attempt, sorted(case.attempts, key=lambda each: not each.failures)))
    goal = _tag("p", f"Goal: {case.goal}") if case.goal != case.name else ""
    summary = f"<summary>{_mark(case.passed)} {_tag('span', case.name)}</summary>"
    return f"<details{'' if case.passed else ' open'}>{summary}{goal}{attempts}</details>"


def _attempt(attempt: Attempt) -> str:
    notes = attempt.failures[:]
    if attempt.simulated:
        notes.append("A model played the user.")
    if attempt.model_judged and attempt.acceptable:
        notes.append(f"Model-judged: {attempt.model_judged}")
    if attempt.human_passed is not None:
        notes.append(
            f"A person said {'pass' if attempt.human_passed else 'fail'}. {attempt.human_note}"
        )
    items = "".join(_tag("li", note) for note in notes)
    return f"<ul>{items}</ul>" + _tag("pre", "\n".join(attempt.trace))


def _table(rows: Iterable[tuple[str, str]]) -> str:
    body = "".join(f"<tr>{_tag('th', label)}{_tag('td', text)}</tr>" for label, text in rows)
    return f"<table>{body}</table>"


def _mark(passed: bool) -> str:
    return '<b class="pass">passed</b>' if passed else '<b class="fail">failed</b>'


def _tag(name: str, text: str) -> str:
    return f"<{name}>{escape(printable(text))}</{name}>"
