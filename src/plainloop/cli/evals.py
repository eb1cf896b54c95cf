"""The commands that tell whether a change made an agent better, and whether it can ship."""

import argparse
import contextlib
import importlib
import itertools
import json
import os
import random
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from plainloop._util.aio import block_on
from plainloop._util.text import printable, read_text
from plainloop.agent import Agent
from plainloop.cli import apps, running
from plainloop.cli.keyboard import Keyboard
from plainloop.cli.options import Commands, add_command
from plainloop.cli.terminal import out, out_either, out_json, say
from plainloop.errors import SetupError

if TYPE_CHECKING:  # each command imports what it needs, so that the others start fast
    from plainloop.evals import Report

BAR = 30


def add_commands(commands: Commands) -> None:
    parsers = {command: add_command(commands, command) for command in (replay, eval_, check)}
    for parser in parsers.values():
        parser.add_argument("app", metavar="APP")
        parser.add_argument("--model", help="in place of the app's")
    parsers[replay].add_argument(
        "runs", metavar="RUN", nargs="+", help="an id, or an exported file"
    )
    add = parsers[replay].add_argument
    add("--live-from", type=int, metavar="STEP", help="ask the model from this step on")
    add("--max-cost-cents", type=float, metavar="N", help="for the live steps (default: 100)")
    parsers[check].add_argument("--cases", metavar="FILE", help="default: APP.cases.* beside APP")

    add = parsers[eval_].add_argument
    add("cases", metavar="CASES", help="a JSON Lines, YAML or CSV file")
    add("--repeat", type=int, default=1, metavar="K", help="run each case K times, for pass^k")
    add("--concurrency", type=int, metavar="N", help="runs at a time (default: 8)")
    add("--max-cost-cents", type=float, metavar="N", help="for all cases together (default: 100)")
    add("--judge", metavar="MODEL", help="grades rubrics (default: the agent's model)")
    add("--user-model", metavar="MODEL", help="plays simulated users (default: the agent's model)")
    add("--state", metavar="FILE", help="file.py or file.py:name, which has a StateCheck")
    add("--baseline", metavar="FILE", help="a saved report, which no case may fall below")
    for bound, example in (("--min", "pass_rate=0.9"), ("--max", "steps=4")):
        about = f"a threshold, such as {example}"
        add(bound, type=_threshold, action="append", default=[], metavar="SCORE=N", help=about)
    add("--allow-failures", action="store_true", help="gate on thresholds and the baseline alone")
    add("--save", metavar="FILE", help="write the report as JSON")
    add("--html", metavar="FILE", help="write the report as a page")
    add("--review", type=int, default=0, metavar="N", help="give your own verdict on N runs")

    add = add_command(commands, compare).add_argument
    add("baseline", metavar="BEFORE", help="a report from eval --save")
    add("other", metavar="AFTER", help="another, on the same cases")

    add = add_command(commands, export).add_argument
    add("runs", metavar="RUN", nargs="+")
    add("--cases", action="store_true", help="as eval cases, not as recordings to replay")
    add("--whole-thread", action="store_true", help="one case of each run's thread, in turns")
    add("--to", metavar="FILE", help="a file to add to (default: standard output)")


def replay(args: argparse.Namespace) -> int:
    """Re-run recorded runs against today's code, for free, and show the first difference."""
    from plainloop import evals

    if args.live_from is not None:
        return _replay_live(args)
    with apps.load(args.app, args.store, args.model) as agent, _prints_aside():
        results = evals.replay(agent, *args.runs)
    different = [result for result in results if not result.same]
    if args.json:
        out_json(results)
        return int(bool(different))
    for result in different:
        shown = result.difference if result is different[0] else result.difference.split("\n")[0]
        out(f"Run {result.id}: {shown}")
    out(f"{len(results) - len(different)} of {len(results)} runs would make the same requests.")
    return int(bool(different))


def _replay_live(args: argparse.Namespace) -> int:
    from plainloop import evals

    if len(args.runs) > 1:
        raise SetupError("--live-from takes one run.")
    with running.load_agent(args, default_local=True) as agent, _prints_aside():
        fork = evals.replay_from(
            agent, args.runs[0], args.live_from, max_cost_cents=args.max_cost_cents
        )
    out_either(args.json, fork, str(fork))
    return int(fork.live.outcome == "escalated")


def compare(args: argparse.Namespace) -> int:
    """Compare two saved reports: the cases that changed, the cost, and a paired test."""
    from plainloop import evals

    comparison = evals.compare(args.baseline, args.other)
    out_either(args.json, comparison, str(comparison))
    return int(bool(comparison.worse))


def export(args: argparse.Namespace) -> int:
    """Write runs in a form that can be committed: recordings to replay, or eval cases."""
    from plainloop.evals import files, recordings, saving, spreadsheets

    as_cases = args.cases or args.whole_thread
    case_of = saving.case_of_thread if args.whole_thread else saving.case_of_run
    if args.to and spreadsheets.is_csv(args.to):
        raise SetupError(f"A spreadsheet cannot hold results: give {args.to} the ending .yaml.")
    if (as_yaml := args.to and files.is_yaml(args.to)) and not as_cases:
        raise SetupError(f"Recordings are JSON Lines: give {args.to} the ending .jsonl.")
    with Agent(store=args.store) as agent:

        async def line(run_id: str) -> str:
            if as_cases:
                return json.dumps(await case_of(agent.journal, run_id), ensure_ascii=False)
            return recordings.as_line(await recordings.recording_of(agent.journal, run_id))

        lines = [block_on(line(run_id)) for run_id in args.runs]
    count = len(lines)
    if as_yaml:
        lines = [files.as_yaml(lines)]
    if args.to:
        before = read_text(args.to).rstrip() if os.path.exists(args.to) else ""
        files.write_text(args.to, "\n".join([before, *lines, ""]).lstrip("\n"))
        say(f"Added {count} to {args.to}. Read it for private data before you commit it.")
    else:
        sys.stdout.buffer.write("".join(f"{printable(line)}\n" for line in lines).encode())
    return 0


def eval_(args: argparse.Namespace) -> int:
    """Run cases against a live model, with no side effect, and score them."""
    from plainloop import evals
    from plainloop.evals import cases, files

    needs_model = any(isinstance(case, cases.Case) for case in files.read_cases(args.cases))
    save = args.save or (_new_report_beside(args.cases) if args.review else None)
    if args.review < 0:
        raise SetupError("--review takes a number of runs, 1 or more.")
    for file in filter(None, (save, args.html)):  # better to know before the money is spent
        files.check_writable(file, args.cases)
    with running.load_agent(args, default_local=needs_model) as agent, _prints_aside():
        names = ["repeat", "concurrency", "max_cost_cents", "judge", "baseline", "allow_failures"]
        options = {name: getattr(args, name) for name in names}
        options |= {"at_least": dict(args.min), "at_most": dict(args.max)}
        options["user_model"] = args.user_model
        if args.state:
            options["state"] = apps.find_instance(args.state, evals.StateCheck)
        report = evals.evaluate(agent, args.cases, on_progress=_show_progress, **options)
    _review(report, args.review)
    out_either(args.json, report, str(report))
    if save:
        report.save(save)
        say(f"Saved the report as {save}.")
    if args.html:
        files.write_text(args.html, evals.as_html(report))
    return int(not report.passed)


def check(args: argparse.Namespace) -> int:
    """Go through the checklist before shipping. No tool runs, and nothing is paid."""
    from plainloop.evals import checking

    with apps.load(args.app, args.store, args.model) as agent, _prints_aside():
        source = args.app if args.app.lower().endswith(".py") else args.app.rpartition(":")[0]
        if not source.lower().endswith(".py"):
            source = importlib.import_module(source).__file__
        files = [args.cases] if args.cases else checking.cases_beside(source)
        checks = checking.check(agent, *files)
    passes = sum(each.passed for each in checks)
    verdict = f"{passes} of {len(checks)} checks passed."
    out_either(args.json, checks, "\n".join([*map(str, checks), verdict]))
    return int(passes < len(checks))


def _new_report_beside(cases: str) -> Path:
    """Choose an unused name, since an earlier report may hold verdicts or be the baseline."""
    endings = (f".report{n if n > 1 else ''}.json" for n in itertools.count(1))
    return next(file for file in map(Path(cases).with_suffix, endings) if not file.exists())


def _prints_aside() -> contextlib.AbstractContextManager[object]:
    return contextlib.redirect_stdout(sys.stderr)  # what the app prints is not the report


def _threshold(text: str) -> tuple[str, float]:
    name, _, number = text.partition("=")
    try:
        value = float(number.removesuffix("%")) / (100 if number.endswith("%") else 1)
    except ValueError:
        raise argparse.ArgumentTypeError("write a score and a number, as in mrr=0.8") from None
    return name.strip().lower().replace("-", "_"), value


def _show_progress(done: int, total: int) -> None:
    bar = f"[{'#' * (BAR * done // total):{BAR}}] {done}/{total}"
    if sys.stderr.isatty():
        print(f"\r{bar}", end="\n" if done == total else "", file=sys.stderr, flush=True)
    elif done and 10 * done // total > 10 * (done - 1) // total:  # a log gets ten lines at most
        say(bar)


def _review(report: "Report", count: int) -> None:
    """Ask for a person's verdicts. The automatic ones are hidden, so as not to sway them."""
    runs = [(case, attempt) for case in report.cases for attempt in case.attempts]
    sample = random.sample(runs, min(count, len(runs)))
    with contextlib.suppress(KeyboardInterrupt):  # it ends the review, and the report is kept
        for number, (case, attempt) in enumerate(sample, 1):
            say("\n".join([f"\nReview {number} of {len(sample)}: {case.goal}", *attempt.trace]))
            line = Keyboard().ask("Acceptable? [y] or [n], then any note; [Enter] skips: ")
            if line is None:
                break
            word, _, note = line.partition(" ")
            if (word := word.lower().rstrip(",:")) in ("y", "yes", "n", "no"):
                attempt.human_passed, attempt.human_note = word[0] == "y", note.strip()
