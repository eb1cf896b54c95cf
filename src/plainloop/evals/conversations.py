"""Playing one case from its first turn to its last, and noting what each turn did."""

from collections.abc import Mapping
from typing import NamedTuple

from plainloop.evals import matching
from plainloop.evals.cases import Case, Turn
from plainloop.evals.matching import MadeCall
from plainloop.evals.script import Script
from plainloop.evals.simulated import GREETING, NoReply, SimulatedUser
from plainloop.evals.staging import Leaves, Stage
from plainloop.events import Decided
from plainloop.runs.load import load_state
from plainloop.runs.result import Result
from plainloop.runs.start import RunOptions, start_run
from plainloop.runs.trace import lines_for
from plainloop.state import CallState, State
from plainloop.tools.tool import Tool

THREAD = "evaluation"


class Played(NamedTuple):
    """A turn, or a whole conversation, and the checks that it is held to."""

    label: str  # what its failures start with
    goal: str
    script: Script
    calls: list[MadeCall]
    answer: str
    trace: list[str]
    wrong_ending: list[str]


class Conversation:
    def __init__(self, case: Case, stage: Stage, tools: Mapping[str, Tool]) -> None:
        self.case = case
        self.stage = stage
        self.turns: list[Played] = []
        self.states: dict[str, State] = {}  # of each top run, as it was last seen
        self.last: State | None = None
        self._tools = tools
        self._script = stage.script  # of the whole case
        self._problems: list[str] = []  # which belong to no turn

    async def play_turns(self) -> None:
        """Play the written turns. Those after one that ends wrongly would tell nothing."""
        case = self.case
        turns = list(case.turns) or [Turn(case.goal, sends=case.sends)]
        if case.outcome or case.reason:
            turns[-1] = turns[-1].replace(outcome=case.outcome, reason=case.reason)
        for number, turn in enumerate(turns, 1):
            label = f"Turn {number}: " if case.turns else ""
            await self._play(turn, label, may_ask=number < len(turns))
            if self.turns[-1].wrong_ending:
                return

    async def play_with(self, user: SimulatedUser) -> None:
        """Let the user talk until they are done or out of turns, or the agent gives up."""
        case = self.case
        try:
            goal = case.goal or await user.reply_to(GREETING)
            while goal and len(self.turns) < case.max_turns:
                state = await self._play(Turn(goal), "", check_ending=False)
                if state.ended and state.ended.outcome == "escalated":
                    goal = None
                else:
                    goal = await user.reply_to(str(Result(state)))
        except NoReply as error:
            self._problems.append(str(error))
            return
        if goal:
            self._problems.append(f"The simulated user was not done after {case.max_turns} turns.")
        elif not self.last:
            self._problems.append("The simulated user said nothing: give the case a goal.")
        else:
            self._problems += matching.wrong_ending(case, self.last, case.calls, may_ask=True)

    def whole(self) -> Played:
        return Played(
            label="",
            goal=self.case.title,
            script=self._script,
            calls=self._calls(*self.states.values()),
            answer="\n".join(turn.answer for turn in self.turns if turn.answer),
            trace=[line for turn in self.turns for line in turn.trace],
            wrong_ending=self._problems,
        )

    async def _play(
        self, turn: Turn, label: str, *, may_ask: bool = False, check_ending: bool = True
    ) -> State:
        stage, first_event = self.stage, len(self.stage.events)
        script = Script(turn, self._tools, self._script)
        stage.use(script)
        old = {(state.id, call.call.id) for state, call in self._calls(*self.states.values())}

        def is_own(state: State, call: CallState) -> bool:
            is_new = (state.id, call.call.id) not in old
            return is_new or (turn.resume and bool(call.asked) and script.lists(state, call))

        def leaves(top: State) -> Leaves:
            own = [each for each in self._calls(top) if is_own(*each)]
            stays = self._is_at_expected_pause(turn, script, own, top)
            # A turn that resumes and lists calls decides only those.
            return lambda *each: stays or bool(turn.resume and turn.calls and not is_own(*each))

        begun = [await self._say(turn.goal)] if turn.goal else await self._waiting_runs()
        touched = []
        for state in begun:
            settled = await stage.settle(state, leaves) if _is_pending(state) else state
            if turn.goal or settled is not state:
                touched.append(settled)
                self.last = self.states[settled.id] = settled

        assert self.last
        answer = _said(self.last) if touched else ""
        is_several = bool(self.case.turns or self.case.simulated_user)
        trace = [f"User: {turn.goal}"] if turn.goal and is_several else []
        trace += [line for event in stage.events[first_event:] for line in lines_for(event)]
        trace.append(f"Answer: {answer}" if answer else Result(self.last).summary)
        ending = [] if touched else ["There was nothing to resume."]
        if touched and check_ending:
            ending = matching.wrong_ending(turn, self.last, script.calls, may_ask=may_ask)
        calls = [each for each in self._calls(*touched) if is_own(*each)]
        self.turns.append(Played(label, turn.goal or "", script, calls, answer, trace, ending))
        return self.last

    def _is_at_expected_pause(
        self, turn: Turn, script: Script, own: list[MadeCall], top: State
    ) -> bool:
        """Tell whether a turn that should end as pending has made all of its listed calls."""
        says_where = any(call.waits_for for call in script.calls)
        if turn.outcome != "pending" or turn.resume or says_where or turn.answers:
            return False
        if self.case.answers or script.unmade(own):
            return False
        return bool(self.case.turns) or not self._script.unmade(self._calls(top))

    async def _say(self, goal: str) -> State:
        case, stage, last = self.case, self.stage, self.last
        options = RunOptions(user=case.user, metadata=case.metadata)
        if not case.history:
            options["thread"] = THREAD if case.turns or case.simulated_user else None
        elif not last:
            options["history"] = case.history
        elif question := _open_question(last):  # only on a thread does a message answer it
            answer = Decided(question, "settled", case.user, text=goal, is_json=False)
            return await stage.resume(last.id, answer)
        else:
            options["history"] = Result(last).messages
        return await start_run(stage.agent, goal, stage.host, options)

    async def _waiting_runs(self) -> list[State]:
        journal = self.stage.agent.journal
        run_ids = dict.fromkeys(item.run_id for item in await journal.pending())
        return [await load_state(journal, run_id) for run_id in run_ids]

    @staticmethod
    def _calls(*tops: State) -> list[MadeCall]:
        return [(state, call) for top in tops for _, state, call in top.walk()]


def _is_pending(state: State) -> bool:
    return bool(state.ended and state.ended.outcome == "pending")


def _open_question(state: State) -> str | None:
    return next((item.id for item in Result(state).pending if item.kind == "question"), None)


def _said(state: State) -> str:
    """Return the answer or the question that a run ended with. A notice of ours is neither."""
    result = Result(state)
    return str(result) if result.outcome == "done" or _open_question(state) else ""
