"""What an evaluation found: each attempt, the scores, and the gates that it missed."""

import math
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Self

import msgspec

from plainloop._util.text import one_line, read_text
from plainloop.errors import SetupError
from plainloop.evals.files import File, write_text

RATES = (
    "pass_rate",
    "pass_k",
    "completion_rate",
    "tool_call_accuracy",
    "answer_acceptability",
    "state_accuracy",
)
RECALL = ("recall_at_k", "mrr")
SCORES = (*RATES, *RECALL, "steps", "cost_cents", "latency", "latency_p95")
SIGNIFICANCE = 0.05


class Attempt(msgspec.Struct):
    """One run of a case. None means that the case does not ask."""

    failures: list[str]
    seconds: float
    trace: list[str]
    outcome: str | None = None
    answer: str = ""
    steps: int | None = None
    cost_cents: float | None = None
    completed: bool | None = None
    calls_right: bool | None = None
    acceptable: bool | None = None
    model_judged: str | None = None  # the judge's reason
    recall: float | None = None
    reciprocal_rank: float | None = None
    human_passed: bool | None = None
    human_note: str = ""
    state_right: bool | None = None
    turns: int | None = None
    simulated: bool = False  # a model played the user


class CaseReport(msgspec.Struct):
    name: str
    goal: str
    passed: bool  # on every attempt
    attempts: list[Attempt]

    @classmethod
    def of(cls, name: str, goal: str, attempts: list[Attempt]) -> Self:
        return cls(name, goal, not any(attempt.failures for attempt in attempts), attempts)

    def marks(self) -> tuple[float, ...]:
        """Average what a baseline is compared by: passes, recall and reciprocal rank."""
        marks = [(not a.failures, a.recall or 0, a.reciprocal_rank or 0) for a in self.attempts]
        return tuple(round(fmean(column), 9) for column in zip(*marks, strict=True))

    @property
    def passes(self) -> str:
        return f"{sum(not attempt.failures for attempt in self.attempts)}/{len(self.attempts)}"

    @property
    def simulated(self) -> bool:
        return any(attempt.simulated for attempt in self.attempts)


class Comparison(msgspec.Struct):
    scores: dict[str, float | None]  # the baseline's
    worse: list[str]
    better: list[str]
    new: list[str]
    gone: list[str]
    shared: int = 0  # the cases that both have
    p_value: float = 1  # of the sign test over those
    # Each of these has the baseline's first.
    passes: dict[str, tuple[str, str]] = {}  # of the cases that changed, such as "2/3"
    cost_cents: tuple[float, float] | None = None  # of a run, over the shared cases
    models: tuple[str, str] = ("", "")
    simulated: int = 0  # how many of the shared cases rest on a simulated user

    def lines(self) -> list[tuple[str, str]]:
        lines = []
        for kind in ("worse", "better", "new", "gone"):
            lines += [(kind, name) for name in getattr(self, kind)]
        for name, (before, now) in self.passes.items():
            if before != now and not before[-2:] == now[-2:] == "/1":
                lines.append(("passes", f"{before}, now {now}: {name}"))
        if self.models[0] != self.models[1]:
            lines.append(("model", "{}, now {}".format(*self.models)))
        if self.cost_cents:
            lines.append(("cost", "{:.3f} cents a run, now {:.3f}".format(*self.cost_cents)))
        if self.simulated:
            lines.append(("note", f"{self.simulated} of the cases rest on a simulated user."))
        return [*lines, ("paired test", self.conclusion())]

    def conclusion(self) -> str:
        worse, better = len(self.worse), len(self.better)
        counts = f"{better} better and {worse} worse of {self.shared} cases, p = {self.p_value:.2g}"
        if self.p_value >= SIGNIFICANCE:
            return f"{counts}: the difference may be chance."
        return f"{counts}: it is {'better' if better > worse else 'worse'} by more than chance."

    def __str__(self) -> str:
        return "\n".join(f"{label}: {one_line(text, 120)}" for label, text in self.lines())


class Report(msgspec.Struct):
    model: str
    repeat: int
    cases: list[CaseReport]
    scores: dict[str, float | None]
    pass_k_interval: tuple[float, float]  # 95%
    total_cost_cents: float | None  # with the judge's and the simulated users'
    baseline: Comparison | None = None
    missed: list[str] = []  # the gates, in words
    passed: bool = True
    notes: list[str] = []

    def save(self, file: File) -> None:
        """Write the report as JSON, which can be the baseline of a later evaluation."""
        write_text(file, msgspec.json.format(msgspec.json.encode(self)).decode() + "\n")

    def score_lines(self) -> list[tuple[str, str]]:
        attempts = [attempt for case in self.cases for attempt in case.attempts]
        judged = sum(attempt.model_judged is not None for attempt in attempts)
        low, high = self.pass_k_interval
        notes = {
            "pass_k": f" (95% interval {low:.0%} to {high:.0%})",
            "answer_acceptability": f" ({judged} model-judged)" if judged else "",
            "steps": " a run",
            "cost_cents": " a run",
            "latency": " s a run",
            "latency_p95": " s",
        }
        labels = {"pass_k": f"pass^{self.repeat}", "recall_at_k": "recall@k", "mrr": "MRR"}
        labels |= {"tool_call_accuracy": "tool-call accuracy", "cost_cents": "cost in cents"}
        lines = []
        for name, value in self.scores.items():
            if value is not None:
                before = self.baseline.scores.get(name) if self.baseline else None
                was = "" if before is None else f"; baseline {_figure(name, before)}"
                text = _figure(name, value) + notes.get(name, "") + was
                lines.append((labels.get(name, name.replace("_", " ")), text))
        total = self.total_cost_cents
        lines.append(("total cost", "price unknown" if total is None else f"{total:.3f} cents"))
        if simulated := sum(case.simulated for case in self.cases):
            text = f"{simulated} of {len(self.cases)} cases rest on a model that played the user"
            lines.append(("simulated", text))
        lines += [("note", note) for note in self.notes]
        reviewed = [attempt for attempt in attempts if attempt.human_passed is not None]
        if reviewed:
            agreed = sum(attempt.human_passed != bool(attempt.failures) for attempt in reviewed)
            lines.append(("review", f"a person agreed with {agreed} of {len(reviewed)} verdicts"))
        return lines

    def verdict(self) -> str:
        passes = sum(case.passed for case in self.cases)
        return " ".join([f"{passes} of {len(self.cases)} cases passed.", *self.missed])

    def __str__(self) -> str:
        lines = []
        for case in self.cases:
            count = f" ({case.passes})" if len(case.attempts) > 1 else ""
            count += " (simulated user)" if case.simulated else ""
            lines.append(f"{'pass' if case.passed else 'FAIL'}  {one_line(case.name, 100)}{count}")
            failures = dict.fromkeys(f for attempt in case.attempts for f in attempt.failures)
            lines += [f"        {one_line(failure, 500)}" for failure in failures]
        lines += ["", *(f"{label:22}{text}" for label, text in self.score_lines()), ""]
        lines += [str(self.baseline)] if self.baseline else []
        return "\n".join([*lines, self.verdict()])


def _figure(name: str, value: float) -> str:
    return f"{value:.0%}" if name in RATES else f"{round(value, 3):g}"


def read_report(file: File) -> Report:
    try:
        return msgspec.json.decode(read_text(file), type=Report)
    except msgspec.DecodeError as error:
        problem = f"{file} is not a report ({error}): make one with `plainloop eval --save`."
        raise SetupError(problem) from None


def scores_of(cases: list[CaseReport]) -> dict[str, float | None]:
    attempts = [attempt for case in cases for attempt in case.attempts]
    runs = [attempt for attempt in attempts if attempt.outcome]
    times, costs = sorted(a.seconds for a in runs), [a.cost_cents for a in runs]
    return {
        "pass_rate": _mean(not a.failures for a in attempts),
        "pass_k": _mean(case.passed for case in cases),
        "completion_rate": _mean(a.completed for a in runs),
        "tool_call_accuracy": _mean(a.calls_right for a in runs),
        "answer_acceptability": _mean(a.acceptable for a in runs),
        "state_accuracy": _mean(a.state_right for a in attempts),
        "recall_at_k": _mean(a.recall for a in attempts),
        "mrr": _mean(a.reciprocal_rank for a in attempts),
        "steps": _mean(a.steps for a in runs),
        "cost_cents": None if None in costs else _mean(costs),
        "latency": _mean(times),
        "latency_p95": times[math.ceil(len(times) * 0.95) - 1] if times else None,
    }


def _mean(values: Iterable[float | None]) -> float | None:
    given = [value for value in values if value is not None]
    return fmean(given) if given else None


def wilson(passes: int, count: int, z: float = 1.96) -> tuple[float, float]:
    """Give the interval over cases, since the attempts at one case are not independent."""
    spread = z * math.sqrt(passes * (count - passes) / count + z * z / 4)
    middle, scale = passes + z * z / 2, count + z * z
    return max((middle - spread) / scale, 0), min((middle + spread) / scale, 1)


def compare(baseline: Report | File, other: Report | File) -> Comparison:
    """Compare two reports on the same cases, as of two prompts or two models."""
    baseline = baseline if isinstance(baseline, Report) else read_report(baseline)
    other = other if isinstance(other, Report) else read_report(other)
    if {case.name for case in baseline.cases}.isdisjoint(case.name for case in other.cases):
        raise SetupError("The two reports have no case in common: evaluate the same cases.")
    return compare_cases(other.cases, other.model, baseline)


def compare_cases(cases: list[CaseReport], model: str, baseline: Report) -> Comparison:
    before = {case.name: case for case in baseline.cases}
    now = {case.name: case for case in cases}
    shared = [name for name in now if name in before]
    changed = [name for name in shared if now[name].marks() != before[name].marks()]
    worse, better = list[str](), list[str]()
    for name in changed:
        pairs = zip(now[name].marks(), before[name].marks(), strict=True)
        (worse if any(new < old for new, old in pairs) else better).append(name)
    cost_before = scores_of([before[name] for name in shared])["cost_cents"]
    cost_now = scores_of([now[name] for name in shared])["cost_cents"]
    return Comparison(
        scores=baseline.scores,
        worse=worse,
        better=better,
        new=[name for name in now if name not in before],
        gone=[name for name in before if name not in now],
        shared=len(shared),
        p_value=sign_test(len(better), len(worse)),
        passes={name: (before[name].passes, now[name].passes) for name in changed},
        cost_cents=None if cost_before is None or cost_now is None else (cost_before, cost_now),
        models=(baseline.model, model),
        simulated=sum(now[name].simulated for name in shared),
    )


def sign_test(better: int, worse: int) -> float:
    """Give the exact chance of a split this uneven, if each change were the toss of a coin."""
    changed = better + worse
    ways = tail = 1
    for count in range(min(better, worse)):
        ways = ways * (changed - count) // (count + 1)
        tail += ways
    return min(2 * tail / (1 << changed), 1.0)


def missed_thresholds(
    scores: Mapping[str, float | None], at_least: Mapping[str, float], at_most: Mapping[str, float]
) -> list[str]:
    missed = []
    for sign, side, limits in ((-1, "below", at_least), (1, "above", at_most)):
        for name, limit in limits.items():
            if (value := scores[name]) is None:
                missed.append(f"{name} has a threshold, but was not measured.")
            elif (value - limit) * sign > 1e-9:
                missed.append(f"{name} is {value:.3g}, {side} the threshold of {limit:g}.")
    return missed
