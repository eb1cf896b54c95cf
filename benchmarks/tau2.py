"""Score an agent on the retail tasks of tau2-bench, by the database that it leaves, as pass^k.

    python benchmarks/tau2.py FOLDER --model MODEL --repeat 4 --max-cost-cents 2000
    python benchmarks/tau2.py FOLDER --scripted faithful

The folder holds policy.md, db.json and tasks.jsonl. A second model plays the customer. A task's
right database is the one that its listed actions leave. `--scripted` needs no model: it makes
those actions, or drops or alters one write, and so proves the harness and not any agent.
"""

import argparse
import contextlib
import itertools
import json
import math
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

from tau2_shop import READS, WRITES

from plainloop import Agent, Call, Context, Instructions, PlainloopError, Request, ToolError
from plainloop.evals import Case, Report, StateCheck, evaluate
from plainloop.testing import ScriptedModel

Task = dict[str, Any]
Action = dict[str, Any]

WRITES_BY_NAME = {each.name: each for each in WRITES}
SCENARIO_PARTS = {
    "reason_for_call": "Why you write",
    "known_info": "What you know",
    "unknown_info": "What you do not know",
    "task_instructions": "How you behave",
}


class Shop:
    def __init__(self, folder: Path) -> None:
        self.policy = (folder / "policy.md").read_text(encoding="utf-8-sig")
        lines = (folder / "tasks.jsonl").read_text(encoding="utf-8-sig").split("\n")
        self.tasks: list[Task] = [json.loads(line) for line in lines if line.strip()]
        self._database = (folder / "db.json").read_text(encoding="utf-8-sig")

    def after(self, actions: list[Action]) -> dict[str, Any]:
        """Make a new database, and do the writes among these actions on it."""
        context = Context("", deps=json.loads(self._database))
        for action in actions:
            if write := WRITES_BY_NAME.get(action["name"]):
                with contextlib.suppress(ToolError):  # a task may list an attempt that must fail
                    write(context, **action["arguments"])
        return context.deps

    def differences(self, database: dict[str, Any], case: Case) -> list[str]:
        expected = self.after(case.state)
        return [
            f"{key} differs in {name}"
            for table, records in expected.items()
            for key, record in records.items()
            if record != database[table][key]
            for name in record | database[table][key]
            if record.get(name) != database[table][key].get(name)
        ]


def actions_of(task: Task) -> list[Action]:
    return task["evaluation_criteria"]["actions"] or []


def scenario_of(task: Task) -> str:
    given = task["user_scenario"]["instructions"]
    parts = [f"{label}: {given[key]}" for key, label in SCENARIO_PARTS.items() if given.get(key)]
    return "\n".join(parts)


def case_of(task: Task) -> dict[str, Any]:
    return {
        "name": f"task {task['id']}",
        "simulated_user": scenario_of(task),
        "max_turns": 40,
        "state": actions_of(task),
    }


def spoiled(shop: Shop, actions: list[Action], how: str) -> list[Action] | None:
    """Drop or alter the last write that matters. Return None if no write does."""
    expected = shop.after(actions)
    for index in reversed(range(len(actions))):
        before, action, later = actions[:index], actions[index], actions[index + 1 :]
        if action["name"] in WRITES_BY_NAME and shop.after(before + later) != expected:
            return before + ([] if how == "drop" else [altered(action)]) + later
    return None


def altered(action: Action) -> Action:
    """Get one argument of a write slightly wrong."""
    arguments = dict(action["arguments"])
    if "reason" in arguments:
        is_mistake = arguments["reason"] == "ordered by mistake"
        arguments["reason"] = "no longer needed" if is_mistake else "ordered by mistake"
    elif "zip" in arguments:
        arguments["zip"] = "00000"
    elif "item_ids" in arguments:
        arguments |= {name: ids[1:] for name, ids in arguments.items() if name.endswith("item_ids")}
    else:
        arguments["payment_method_id"] += "0"
    return action | {"arguments": arguments}


def scripted(plans: dict[str, list[Action]]) -> tuple[ScriptedModel, ScriptedModel]:
    """Make an agent's model and a user's. The user recites a scenario, which has a plan here."""

    def agent_says(request: Request) -> Call | str:
        plan = plans[request.messages[0].text]
        done = sum(message.role == "tool" for message in request.messages)
        return Call(plan[done]["name"], plan[done]["arguments"]) if done < len(plan) else "Done."

    def user_says(request: Request) -> str:
        if len(request.messages) > 1:
            return "[DONE]"
        return next(scenario for scenario in plans if request.instructions.endswith(scenario))

    return ScriptedModel(itertools.repeat(agent_says)), ScriptedModel(itertools.repeat(user_says))


def pass_to_the_k(report: Report, k: int) -> float:
    """Estimate the chance that k trials of a task all pass, averaged over the tasks."""
    passes = [sum(not each.failures for each in case.attempts) for case in report.cases]
    return fmean(math.comb(count, k) / math.comb(report.repeat, k) for count in passes)


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    model = parser.add_mutually_exclusive_group(required=True)
    model.add_argument("--model")
    model.add_argument("--scripted", choices=["faithful", "drop", "alter"])
    parser.add_argument("--user-model", help="plays the customer (default: the agent's model)")
    parser.add_argument("--repeat", type=int, default=1, metavar="K")
    parser.add_argument("--tasks", type=int, metavar="N", help="only the first N")
    parser.add_argument("--max-cost-cents", type=float, metavar="N", help="in all (default: 100)")
    parser.add_argument("--save", metavar="FILE", help="write the report, for plainloop compare")
    return parser.parse_args()


def main() -> int:
    args = read_arguments()
    shop = Shop(args.folder)
    tasks, model, user_model = shop.tasks[: args.tasks], args.model, args.user_model
    if args.scripted:
        plans = {scenario_of(task): actions_of(task) for task in tasks}
        if args.scripted != "faithful":
            changed = {key: spoiled(shop, plan, args.scripted) for key, plan in plans.items()}
            plans = {key: plan for key, plan in changed.items() if plan is not None}
            print(f"{len(tasks) - len(plans)} tasks have no write that matters, and are left out.")
            tasks = [task for task in tasks if scenario_of(task) in plans]
        model, user_model = scripted(plans)

    instructions = Instructions.only(shop.policy)
    agent = Agent(model, instructions=instructions, tools=[*READS, *WRITES], max_steps=40)
    report = evaluate(
        agent,
        map(case_of, tasks),
        state=StateCheck(lambda case: shop.after([]), writes=WRITES, check=shop.differences),
        user_model=user_model,
        repeat=args.repeat,
        max_cost_cents=args.max_cost_cents,
    )
    agent.close()
    print(report)
    if args.save:
        report.save(args.save)
    if report.missed:
        print("There is no score, since the money ran out before every task had been tried.")
        return 1
    for k in range(1, args.repeat + 1):
        print(f"pass^{k} = {pass_to_the_k(report, k):.3f} on {len(tasks)} tasks")
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (PlainloopError, OSError) as error:
        sys.exit(str(error))
