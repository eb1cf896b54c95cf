"""Measure how often an agent runs exactly the calls that a BFCL case expects.

    python benchmarks/bfcl.py DATA_FOLDER --sample 120 --seed 1

The folder holds bfcl.jsonl and score.py. A case is one run through the public Agent with its
default settings. Every tool returns "ok", and all calls that really ran, on any step, are scored.
"""

import argparse
import hashlib
import json
import logging
import random
import runpy
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from plainloop import Agent, TextDelta, Tool, tool
from plainloop.evals.report import wilson

Case = dict[str, Any]

# A long answer takes longer than all the rest. By this many streamed pieces, about a token each,
# it is seldom the announcement of a call, so the run is stopped.
ANSWER_PIECES = 48


def part_of(case: Case) -> str:
    """Assign a case to "tune", on which prompts and limits are chosen, or to "test"."""
    return "test" if hashlib.sha256(f"split{case['id']}".encode()).digest()[0] % 2 else "tune"


def sample(cases: list[Case], part: str, size: int, seed: int) -> list[Case]:
    """Draw cases so that each category has its share, also in any start of the list."""
    shares = Counter(case["category"] for case in cases)
    pool = [case for case in cases if part in ("all", part_of(case))]
    random.Random(seed).shuffle(pool)
    seen: Counter[str] = Counter()

    def turn(case: Case) -> float:
        seen[case["category"]] += 1
        return (seen[case["category"]] - 0.5) / shares[case["category"]]

    return sorted(pool, key=turn)[:size]


def calls_made(model: str, case: Case, steps: int) -> list[tuple[str, dict[str, Any]]] | None:
    """Run a case, and list the calls that really ran. Return None if the model failed."""

    def said_by(role: str) -> Iterator[str]:
        return (message["content"] for message in case["messages"] if message["role"] == role)

    tools = [
        tool(Tool(t["name"], t["description"], t["parameters"], lambda **_: "ok"), read_only=True)
        for t in case["tools"]
    ]
    instructions = "\n\n".join(said_by("system"))
    with Agent(model, tools=tools, instructions=instructions, store=":memory:") as agent:
        with closing(agent.stream("\n\n".join(said_by("user")), max_steps=steps)) as events:
            written = 0
            for event in events:
                written = written + 1 if isinstance(event, TextDelta) else 0
                if written == ANSWER_PIECES:
                    break
        result = agent.result(event.run_id)
    if result.reason in ("model_error", "time"):
        print(result.summary)
        return None
    return [(action.name, action.arguments) for action in result.actions]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the folder with bfcl.jsonl and score.py")
    parser.add_argument("--model", default="local")
    parser.add_argument("--part", choices=["test", "tune", "all"], default="test")
    parser.add_argument("--sample", type=int, default=120, help="how many cases")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--steps", type=int, default=4, help="model turns for each case")
    args = parser.parse_args()
    logging.getLogger("plainloop").setLevel(logging.ERROR)  # running out of steps is no news

    calls_match = runpy.run_path(str(args.data / "score.py"))["calls_match"]
    cases = [json.loads(line) for line in (args.data / "bfcl.jsonl").read_bytes().splitlines()]
    right: Counter[str] = Counter()
    total: Counter[str] = Counter()
    for case in sample(cases, args.part, args.sample, args.seed):
        start = time.perf_counter()
        calls = calls_made(args.model, case, args.steps)
        ok = calls is not None and calls_match(calls, case["expected"])
        total.update([case["category"], "all"])
        right.update([case["category"], "all"] if ok else [])
        verdict = "right" if ok else f"WRONG {json.dumps(calls)}"
        print(f"{case['id']:<28}{time.perf_counter() - start:4.0f} s  {verdict}", flush=True)
    for name in sorted(total, key=lambda name: (name == "all", name)):
        print(f"{name:<20}{right[name]:>4} of {total[name]:<4}{right[name] / total[name]:>5.0%}")
    low, high = wilson(right["all"], total["all"])
    print(f"95% interval: {low:.0%} to {high:.0%}")


if __name__ == "__main__":
    main()
