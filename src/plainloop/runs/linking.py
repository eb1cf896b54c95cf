"""Finding the run that a `history` continues, so that its writes and open items still count.

A history holds no id of ours, and may be trimmed or hold only the texts. So each run indexes a hash
of its last exchange: what the user said, and what they were told. Conversations that end alike are
told apart by their earlier texts, and by their system messages and calls.
"""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from plainloop._util.text import short_hash
from plainloop.events import Goal, Replied, Requested, Started
from plainloop.messages import Message
from plainloop.prompt import UNTRUSTED_HEADING
from plainloop.protocols import Journal, ReplyRecord
from plainloop.run import Run
from plainloop.runs.config import AgentTool
from plainloop.runs.load import load_state
from plainloop.runs.result import closed_messages, is_notice, said_to_user
from plainloop.state import State
from plainloop.tools.render import render
from plainloop.tools.tool import Tool
from plainloop.tools.toolset import Toolset

MAX_LOOK_BACK = 5  # exchanges; the program may have added some of its own


class _Exchange(NamedTuple):
    """A message of the user's and the reply to it, as hashes."""

    reply: str
    goal: str
    transcript: str  # of all the exchanges before
    system: tuple[Message, ...] = ()  # one tuple for all the exchanges of a history
    calls: tuple[Message, ...] = ()  # with their results

    @property
    def details(self) -> tuple[Message, ...]:
        return self.system + self.calls

    @property
    def text_hash(self) -> str:
        return short_hash(repr((self.reply, self.goal, self.transcript)))

    @property
    def full_transcript(self) -> str:
        """Hash the transcript together with the details, if there are any."""
        if not self.details:
            return self.transcript
        parts = [
            [(call.id, call.arguments) for call in each.calls] or each.text.strip()
            for each in self.details
        ]
        return short_hash(msgspec.json.encode((self.transcript, parts), order="sorted").decode())


async def link_history(journal: Journal, started: Started, toolset: Toolset) -> Started:
    """Give a run what it inherits from the conversation that its history tells of."""
    started = started.replace(untrusted=await _is_untrusted(journal, started, toolset))
    for exchange in reversed(_exchanges(started, started.history)[-MAX_LOOK_BACK:]):
        found = await _find_reply(journal, exchange)
        if found:
            break
    else:
        found = None
    if found and not found.trusted:  # its texts alone show no sign of the tool
        started = started.replace(untrusted=True)
    if not (found and found.conversation):
        return await _named_after_history(journal, started)
    started = started.replace(conversation=found.conversation, answered_at=found.answered_at)
    # With no user, a partial match may be a stranger's conversation: nothing of it is told.
    if started.user is None and found.transcript != exchange.full_transcript:
        return started
    before = await load_state(journal, found.run_id)
    awaited = before.conversation.awaited | {before.id: found.at}
    return started.replace(awaited=awaited, handoffs=before.conversation.handoffs)


async def _find_reply(journal: Journal, exchange: _Exchange) -> ReplyRecord | None:
    """Find the run that matches best: in every detail, in its texts, or in this exchange alone."""
    transcript = exchange.full_transcript
    found = await journal.find_reply(exchange.reply, exchange.goal, transcript)
    if found and exchange.details and found.transcript != transcript:
        return await journal.find_reply(exchange.reply, exchange.goal, exchange.transcript)
    return found


async def _named_after_history(journal: Journal, started: Started) -> Started:
    """Put a user's runs with the same history into one conversation, though it has no call yet.

    A client whose request broke off has no reply to add, and sends that history again.
    """
    has_unknown_call = any(each.role == "tool" and not each.ok for each in started.history)
    if started.user is None or has_unknown_call:
        return started
    no_reply = _reply_hash(started, "")
    answered = [each for each in _exchanges(started, started.history) if each.reply != no_reply]
    if not answered:
        return started
    conversation = answered[-1].text_hash
    done = await journal.runs(conversation=conversation, outcome="done", limit=1)
    return started.replace(conversation=conversation, answered_at=done[0].updated if done else 0)


def reply_records(state: State, said: str | None = None) -> list[ReplyRecord]:
    """Index an ended run under each form in which its conversation may come back.

    `said` is the text that the caller got, if that is not what `str(result)` gives.
    """
    started = state.started
    has_calls = any(call.write or call.asked for *_, call in state.walk())
    has_calls |= state.may_yet_make_calls
    hands_on = has_calls or started.conversation or state.conversation.handoffs
    asked = Message("user", "")
    told = Message("assistant", said_to_user(state) if said is None else said)
    as_texts = _exchanges(started, [*started.history, asked, told])[-1]
    exchanges = [as_texts._replace(goal=started.goal_hash)]
    if said is None:
        exchanges += _exchanges(started, closed_messages(state))[-1:]
    forms = {(each.reply, each.goal, each.transcript) for each in exchanges}
    if hands_on:
        forms |= {(each.reply, each.goal, each.full_transcript) for each in exchanges}
    is_answer = state.ended is not None and state.ended.outcome == "done"
    return [
        ReplyRecord(
            *form,
            run_id=state.id,
            at=state.at,
            conversation=state.conversation_id if hands_on else None,
            answered_at=state.at if is_answer else started.answered_at,
            trusted=not state.conversation.untrusted,
        )
        for form in forms
    ]


def other_wordings(run: Run) -> set[str]:
    """List what else a caller may keep as an ended run's reply: its stream, or its typed answer."""
    state, output, wordings = run.state, run.toolset.output, set()
    if run.config.stream:
        wordings.add(_streamed_text(state))
    if output and state.closed:
        with contextlib.suppress(ValueError):
            wordings.add(render(output.parse(state.answer)).text)
    return wordings - {said_to_user(state), ""}


def _streamed_text(state: State) -> str:
    """Join the texts of the model's turns, since the run last started or resumed."""
    texts, is_aside = [], False
    for event in state.events[state.resumed.seq if state.resumed else 0 :]:
        if isinstance(event, Requested):
            is_aside = event.aside is not None
        elif isinstance(event, Replied) and not is_aside:
            texts.append(event.text)
    return "".join(texts)


def _exchanges(started: Started, messages: Sequence[Message]) -> list[_Exchange]:
    """Pair each message of the user's with the reply that ended its turn, or else with none."""
    turns: list[list[Message]] = []
    for message in messages:
        if message.role == "user":
            turns.append([message])
        elif turns and message.role != "system":
            turns[-1].append(message)
    system = tuple(m for m in started.history if m.role == "system" and m.text != UNTRUSTED_HEADING)
    exchanges, transcript = [], ""
    for turn in turns:
        goal, last = Goal(turn[0].text), turn[-1]
        reply = last.text if last.role == "assistant" and not last.calls else ""
        calls = tuple(each for each in turn if each.calls or each.role == "tool")
        exchange = _Exchange(
            _reply_hash(started, reply), goal.short_hash, transcript, system, calls
        )
        exchanges.append(exchange)
        transcript = exchange.text_hash
    return exchanges


def _reply_hash(started: Started, text: str) -> str:
    text = text.strip()
    return short_hash(repr((started.agent, started.user, "" if is_notice(text) else text)))


async def _is_untrusted(journal: Journal, started: Started, toolset: Toolset) -> bool:
    history = started.history
    if any(UNTRUSTED_HEADING in message.text[:200] for message in history):
        return True
    # The result of a tool that this agent does not know could have come from anywhere.
    names = {toolset.resolve(call).name for message in history for call in message.calls}
    if any(_may_bring_untrusted(toolset.tools.get(name)) for name in names):
        return True
    if not (started.served and any(map(_may_bring_untrusted, toolset.tools.values()))):
        return False
    # A client's history may hold an answer that quotes outsiders, with no sign of the tool.
    for text in {each.text for each in history if each.role == "assistant" and each.ok}:
        if text and not await journal.is_trusted_reply(_reply_hash(started, text)):
            return True
    return False


def _may_bring_untrusted(tool: Tool | None) -> bool:
    if isinstance(tool, AgentTool):
        toolset = tool.agent.fixed_toolset
        if toolset is None or any(map(_may_bring_untrusted, toolset.tools.values())):
            return True
    return tool is None or tool.untrusted or any(map(_may_bring_untrusted, tool.reaches))
