"""Making a case that expects what a run, or a whole thread, did."""

import bisect
from collections.abc import Iterator
from operator import itemgetter

from plainloop.errors import SetupError
from plainloop.evals.cases import MAX_TURNS
from plainloop.evals.matching import as_chosen
from plainloop.evals.recordings import recording_of
from plainloop.evals.segments import Team
from plainloop.events import (
    Asked,
    CallStarted,
    Decided,
    Ended,
    Event,
    Received,
    Replied,
    Resumed,
    Started,
)
from plainloop.messages import Json, as_openai
from plainloop.protocols import Journal
from plainloop.runs.catching_up import WITHDRAW
from plainloop.runs.load import find_run
from plainloop.state import CallState, State

# A cancellation, a crash or an outage is nothing that a model could do again.
_BY_CHANCE = ("cancelled", "crashing", "superseded", "time", "model_error", "quota")


def can_be_a_case(state: State) -> bool:
    """Tell whether a run has ended, and has a goal with no attachments."""
    return bool(state.ended and state.goal and not state.goal.media)


async def case_of_run(journal: Journal, run_id: str) -> Json:
    """Make a case of one run. What its thread had before becomes the case's history."""
    team = Team(await recording_of(journal, run_id))
    [(_, turn)] = _turns(team, [])
    return _without_empty(turn | _setting([team.top]))


async def case_of_thread(journal: Journal, run_id: str) -> Json:
    """Make a case of the whole thread that a run is on, with a turn for each message."""
    record = await find_run(journal, run_id)
    if record.thread is None:
        return await case_of_run(journal, run_id)
    records = [
        each
        for each in await journal.runs(thread=record.thread, user=record.user)
        if each.user == record.user and each.goal and not each.unstarted
    ]
    records.sort(key=lambda each: each.turn)
    if records and records[-1].outcome == "running":
        records.pop()
    if not records:
        raise _unfinished(run_id)
    if len(records) > MAX_TURNS:
        problem = f"The thread has {len(records)} turns, and a case holds at most {MAX_TURNS}"
        raise SetupError(f"{problem}: save one run, with `plainloop export --cases`.")
    recordings = [await recording_of(journal, each.id) for each in records]
    openings = sorted(
        event.at
        for recording in recordings
        for event in recording.own_events
        if isinstance(event, Started | Resumed)
    )
    teams = list(map(Team, recordings))
    timed = [each for team in teams for each in _turns(team, openings)]
    turns = [turn for _, turn in sorted(timed, key=itemgetter(0))]
    said = turns[0] if len(turns) == 1 else {"turns": turns}
    return _without_empty(said | _setting([team.top for team in teams]))


def _visits(team: Team, openings: list[float]) -> Iterator[list[Event]]:
    """Split a run's events wherever another run of its thread had a go while it waited."""
    events: list[Event] = []
    has_begun = False
    for event in team.timeline():
        has_begun |= isinstance(event, Started)
        if has_begun and isinstance(event, Resumed) and event.run_id == team.recording.run:
            following = bisect.bisect_right(openings, events[-1].at)
            if following < len(openings) and openings[following] < event.at:
                yield events
                events = []
        events.append(event)
    yield events


def _turns(team: Team, openings: list[float]) -> Iterator[tuple[float, Json]]:
    """Yield a run's turn; and one more for each time that it went on after another run."""
    listed: dict[tuple[str, str], Json] = {}
    for number, events in enumerate(_visits(team, openings)):
        for event in events:
            team.apply(event)
        top = team.top
        if not (top.goal and (top.ended or openings)):
            raise _unfinished(top.id)
        if top.goal.media or any(isinstance(each, Received) and each.media for each in events):
            raise SetupError(f"Run {top.id} has attachments, which a case cannot hold: replay it.")
        calls = []
        for _, state, call in top.walk():
            listing = listing_of(state, call)
            if listing and listing != listed.get((state.id, call.call.id)):
                listed[state.id, call.call.id] = listing
                calls.append(listing)
        answers = answers_in(team, events)
        if number and not (calls or answers):  # it was only withdrawn
            continue
        turn: Json = {"resume": True} if number else {"goal": top.goal.text}
        turn |= {"calls": calls, "answers": answers, "sends": _sends(top, events)}
        yield events[0].at, _without_empty(turn | _ending(top, events))


def listing_of(state: State, call: CallState) -> Json | None:
    """List a call with the ending that it had. The model is held to what it said itself."""
    asked, decided, finished = call.asked, call.decided, call.finished
    listed: Json = {"name": call.call.name, "arguments": as_chosen(state, call).arguments}
    if call.result_is_an_answer:  # its wording is no part of what it did
        return {"name": call.call.name}
    if finished and finished.status == "runtime":
        is_choice = call.call.name == WITHDRAW.name or call.call.name.startswith("transfer_to_")
        return {"name": call.call.name} if is_choice else None
    if asked and (call.waiting or (decided and decided.verdict == "withdrawn")):
        waits_for = {"approval": asked.approver, "event": "event", "timer": "event"}.get(asked.kind)
        if waits_for:
            return listed | {"waits_for": waits_for}
    if call.corrected:
        listed["corrected"] = call.call.arguments
    if finished and call.ran:
        return listed | ({"result": finished.value} if finished.ok else {"error": finished.text})
    if asked and decided and decided.verdict == "denied" and not call.started:
        by = {"denied_by": asked.approver} if len(asked.approvers) > 1 else {}
        return listed | {"denied": decided.text} | by
    return listed if asked else None


def answers_in(team: Team, events: list[Event]) -> list[str]:
    """List what the user answered to questions among these events, which the team has folded."""
    answers = []
    for event in events:
        if isinstance(event, Decided) and event.verdict == "settled":
            call = team.states[event.run_id].items[event.id]
            if call.finished and call.result_is_an_answer:
                answers.append(str(call.finished.value).strip() or "(empty)")
    return answers


def _sends(top: State, events: list[Event]) -> list[Json]:
    sends, replies, after_calls = [], 0, False
    for event in events:
        if isinstance(event, Replied):
            replies, after_calls = replies + 1, False
        elif isinstance(event, CallStarted | Asked):
            after_calls = replies > 0
        elif isinstance(event, Received) and event.run_id == top.id:
            sent = {"text": event.text, "step": max(replies, 1), "after_calls": after_calls}
            sends.append(_without_empty(sent))
    return sends


def _ending(top: State, events: list[Event]) -> Json:
    ends = [each for each in events if isinstance(each, Ended) and each.run_id == top.id]
    ended = next((each for each in reversed(ends) if each.reason != "superseded"), None)
    if not ended or ended.reason in _BY_CHANCE:
        return {}
    return {"outcome": ended.outcome, "reason": ended.reason}


def _setting(states: list[State]) -> Json:
    """Gather what was there before the first goal, and all the facts that were recalled."""
    started = states[0].started
    entries = states[0].conversation.entries
    earlier = [e.message for e in entries if e.turn < started.turn and e.message.source != "memory"]
    messages = (message for state in states for message in state.conversation.messages)
    recalled = dict.fromkeys(message.text for message in messages if message.source == "memory")
    facts = (line.removeprefix("- ") for text in recalled for line in text.splitlines()[1:])
    return {
        "user": started.user,
        "metadata": started.metadata,
        "history": list(map(as_openai, [*earlier, *started.history])),
        "facts": list(dict.fromkeys(facts)),
    }


def _without_empty(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value}


def _unfinished(run_id: str) -> SetupError:
    return SetupError(f"Run {run_id} has no goal or no end yet: choose a run that has ended.")
