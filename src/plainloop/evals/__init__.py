"""Replay, evaluation and the shipping check. docs/evaluation.md is their manual."""

from plainloop.evals.checking import Check, acheck, check
from plainloop.evals.evaluating import aevaluate, evaluate
from plainloop.evals.page import as_html
from plainloop.evals.replaying import Replayed, areplay, replay
from plainloop.evals.report import Report

__all__ = [
    "Check",
    "Replayed",
    "Report",
    "acheck",
    "aevaluate",
    "areplay",
    "as_html",
    "check",
    "evaluate",
    "replay",
]
