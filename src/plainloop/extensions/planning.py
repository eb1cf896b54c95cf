"""Plan and execute: `Agent(plan=True)`. The model plans, and the runtime holds it to the plan."""

from plainloop.errors import Stop
from plainloop.events import CallFinished, Event, Planned, PlanStep
from plainloop.execute import ManagedTool
from plainloop.messages import Call
from plainloop.run import Extension, Run
from plainloop.tools.tool import Tool

MAX_REVISIONS = 3
MAX_STEPS = 50

RULES = (
    "Work to a plan:\n"
    "- First call write_plan with your steps.\n"
    "- Do the steps in order. After each, check its result against what the step was for, and "
    "call finish_step.\n"
    "- If a step fails, call write_plan again with the steps that are left."
)
REVISE = "Call write_plan with the steps that are left, or escalate."


def _update(run: Run, call: Call, plan: Planned) -> None:
    run.record(plan)
    run.record(CallFinished(call.id, call.name, _next(plan), "runtime"))


def _next(plan: Planned) -> str:
    for number, step in enumerate(plan.steps, 1):
        if step.status == "to do":
            return f"Now do step {number}: {step.text}"
    return REVISE if _has_failed(plan) else "All steps are done. Give your answer."


def _has_failed(plan: Planned) -> bool:
    return plan.steps[-1].status == "failed"


class Planning(Extension[Planned | None]):
    def __init__(self) -> None:
        steps = {"type": "array", "items": {"type": "string"}, "minItems": 1, "maxItems": MAX_STEPS}
        check = {
            "found": {
                "type": "string",
                "description": "What the step found or did, in a sentence.",
            },
            "succeeded": {"type": "boolean", "description": "Whether it met its purpose."},
        }
        self.instructions = {"plan": RULES}
        self.tools = (
            ManagedTool(
                "write_plan",
                "Write the steps that are left, each with what it is for.",
                {
                    "properties": {"steps": steps},
                    "required": ["steps"],
                    "additionalProperties": False,
                },
                self._write_plan,
            ),
            ManagedTool(
                "finish_step",
                "Report on the current step of the plan.",
                {"properties": check, "required": list(check), "additionalProperties": False},
                self._finish_step,
            ),
        )

    def fold(self, folded: Planned | None, event: Event) -> Planned | None:
        return event if isinstance(event, Planned) else folded

    def check_call(self, run: Run, call: Call, tool: Tool) -> str | None:
        if tool.builtin or tool.name == "write_plan":
            return None
        plan = run.folded(self)
        if plan is None:
            return "Call write_plan first."
        return REVISE if _has_failed(plan) else None

    def check_answer(self, run: Run) -> str | None:
        plan = run.folded(self)
        if plan and plan.steps[-1].status == "to do" and not run.state.loops.answer_only:
            return f"The plan is not finished. {_next(plan)} Then finish_step."
        return None

    async def _write_plan(self, run: Run, call: Call, /, steps: list[str]) -> None:
        old = run.folded(self)
        if old and old.revisions >= MAX_REVISIONS:
            run.record(CallFinished(call.id, call.name, "A person was told.", "refused"))
            run.record(old.replace(revisions=0))  # if they resume the run, it may revise again
            raise Stop(
                f"The plan was revised {MAX_REVISIONS} times, and still does not work.", "asked"
            )
        past = [step for step in old.steps if step.status != "to do"] if old else []
        _update(run, call, Planned((*past, *map(PlanStep, steps)), old.revisions + 1 if old else 0))

    async def _finish_step(self, run: Run, call: Call, /, found: str, succeeded: bool) -> None:
        plan = run.folded(self)
        assert plan  # see `check_call`
        statuses = [step.status for step in plan.steps]
        if "to do" not in statuses:
            run.record(CallFinished(call.id, call.name, _next(plan), "refused"))
            return
        index = statuses.index("to do")
        step = plan.steps[index].replace(
            status="done" if succeeded else "failed", found=f"({found})"
        )
        # The steps after a failed one rested on it, so they go.
        later = plan.steps[index + 1 :] if succeeded else ()
        _update(run, call, plan.replace(steps=(*plan.steps[:index], step, *later)))
