"""Replay, evaluation and the shipping check. docs/evaluation.md is their manual."""

from plainloop.evals.cases import Case
from plainloop.evals.checking import Check, acheck, check
from plainloop.evals.evaluating import aevaluate, evaluate
from plainloop.evals.forking import Fork, areplay_from, replay_from
from plainloop.evals.page import as_html
from plainloop.evals.replaying import Replayed, areplay, replay
from plainloop.evals.report import Comparison, Report, compare
from plainloop.evals.state_checks import StateCheck

__all__ = [
    "Case",
    "Check",
    "Comparison",
    "Fork",
    "Replayed",
    "Report",
    "StateCheck",
    "acheck",
    "aevaluate",
    "areplay",
    "areplay_from",
    "as_html",
    "check",
    "compare",
    "evaluate",
    "replay",
    "replay_from",
]
