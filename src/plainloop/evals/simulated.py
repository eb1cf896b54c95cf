"""A model that plays the user of a case."""

import re

from plainloop.agent import Agent
from plainloop.evals.shared_budget import PaidRehearsal, SharedBudget
from plainloop.prompt import Instructions
from plainloop.protocols import ChatModel
from plainloop.runs.config import Host
from plainloop.runs.start import start_run

DONE = "[DONE]"
_DONE_AS_WRITTEN = re.compile(r"[\[［【] ?done ?[\]］】]|^\W*(?-i:DONE)\W*$", re.I)
GREETING = "Hello! How can I help you?"
RULES = f"""\
You play a customer who writes to an assistant. Each message that you get is the assistant's.
Reply only with what the customer would write: one short message, in the language of the scenario.
Give details when you are asked for them. Make up nothing that the scenario does not say.
When all that you came for is done, or it is clear that it will not be, reply only with {DONE}.

The scenario:
"""


class NoReply(Exception):
    """The model that plays the user has failed."""


class SimulatedUser:
    def __init__(
        self, model: ChatModel, scenario: str, opening: str | None, shared_budget: SharedBudget
    ) -> None:
        if opening:
            scenario += f"\n\nYou have already written: {opening}"
        instructions = Instructions.only(RULES + scenario)
        self.effects = PaidRehearsal(shared_budget)
        self._agent = Agent(model, instructions=instructions, store=":memory:", max_steps=3)
        self._is_done = False

    async def reply_to(self, text: str) -> str | None:
        """Write the user's next message, or return None if they are done."""
        if self._is_done:
            return None
        state = await start_run(self._agent, text, Host(self.effects), {"thread": "conversation"})
        ended = state.ended
        assert ended
        if ended.outcome != "done":
            raise NoReply(f"The simulated user gave no reply ({ended.reason}). {ended.detail}")
        # Words before the mark, such as a last "yes", still reach the assistant.
        message, *after_mark = _DONE_AS_WRITTEN.split(state.answer)
        self._is_done = bool(after_mark)
        return message.strip() if any(map(str.isalnum, message)) or not after_mark else None
