"""The oracle of the conversation tests: what really happened, and what people really decided.

It restates the promises about writes and messages from the outside, and shares no code with them.
Time is a counter that goes up with everything that is noted here.
"""

import itertools
from dataclasses import dataclass, field

NEEDS = {"refund": {"staff"}, "upgrade": {"user", "staff"}}  # who must agree, by tool
ONCE = "ship"  # once=["order"]
SHELL = "shell"  # once=False
REPEATABLE = ("reserve", "export")


@dataclass
class Choice:
    """A call, as the model made it."""

    id: str
    name: str
    at: int  # when its request was sent
    approvals: list = field(default_factory=list)  # those that no attempt has used yet


@dataclass
class Approved:
    approver: str
    shown_at: int  # when the person's card appeared
    at: int


@dataclass
class Attempt:
    """One entry into a tool's code."""

    choice: Choice
    arguments: dict
    user: str
    run_id: str
    key: str
    at: int
    # As far as plainloop can know: "unknown", "returned", "declined" or "failed".
    outcome: str = "unknown"
    known_at: int = 0


class Ledger:
    """Each user has one conversation."""

    def __init__(self):
        self.now = itertools.count(1).__next__
        self.choices = {}  # by call id
        self.attempts = []
        self.faults = []  # noted, since plainloop would catch what a tool or a model raises
        self.begun = {}  # when each run began
        self.answers = []  # pairs of a user and when they were answered
        self.messages = []  # triples of a run, a text that `send` accepted, and when

    def require(self, condition, fault):
        if not condition:
            self.faults.append(fault)

    def start(self, call_id, arguments, *, user, run_id, key):
        """Note an attempt at a write, and check that it was allowed."""
        choice = self.choices[call_id]
        attempt = Attempt(choice, arguments, user, run_id, key, self.now())
        approvals, choice.approvals = choice.approvals, []
        own = [each for each in self.attempts if each.choice is choice]
        if own and choice.name in REPEATABLE:  # it was interrupted
            self.require(key == own[-1].key, f"{call_id} ran again under another key")
            own[-1].outcome = "declined"
        else:
            self._check_approvals(attempt, approvals, is_first=not own)
            self._check_key(attempt)
        self.attempts.append(attempt)
        return attempt

    def decide_doubt(self, call_id, verdict):
        outcome = {"results": "returned", "approve": "declined", "deny": "failed"}[verdict]
        for attempt in self.attempts:
            if attempt.choice.id == call_id and attempt.outcome == "unknown":
                self.learn(attempt, outcome)

    def learn(self, attempt, outcome):
        attempt.outcome = outcome
        attempt.known_at = self.now()

    def unknown(self):
        """List the attempts that only a person can settle."""
        returned = [each for each in self.attempts if each.outcome == "returned"]
        return [
            attempt
            for attempt in self.attempts
            if attempt.outcome == "unknown"
            and not (
                attempt.choice.name in REPEATABLE
                and any(each.key == attempt.key and each.at > attempt.at for each in returned)
            )
        ]

    def _check_approvals(self, attempt, approvals, *, is_first):
        choice = attempt.choice
        missing = NEEDS.get(choice.name, set()) - {each.approver for each in approvals}
        self.require(not (missing and is_first), f"{choice.id} ran without {missing}")

        cards = [each.shown_at for each in approvals if each.approver == "staff"]
        for earlier in self._obstacles(attempt):
            # An approval counts only if the earlier write came before the card.
            fault = f"{choice.id} ran unapproved after {earlier.choice.id} ({earlier.outcome})"
            self.require(max(cards, default=0) > earlier.at, fault)

        agreed_at = max([choice.at, *(each.at for each in approvals)])
        for run_id, text, at in self.messages:
            is_overtaken = run_id == attempt.run_id and at > agreed_at
            self.require(not is_overtaken, f"{choice.id} was chosen before {text}, and ran")

    def _obstacles(self, attempt):
        """Yield the earlier attempts that this one may follow only if staff agree."""
        name, unknown = attempt.choice.name, self.unknown()
        if name == SHELL:
            yield from (each for each in unknown if each.choice is attempt.choice)
            return
        same = self._same_calls(attempt)
        last_return = max((each.known_at for each in same if each.outcome == "returned"), default=0)
        for earlier in self.attempts:
            if earlier.choice.name != name or earlier.outcome == "declined":
                continue
            is_claimed = name == ONCE and earlier.arguments["order"] == attempt.arguments["order"]
            is_open = earlier.user == attempt.user and earlier in unknown
            if earlier not in same:  # whoever has a doubt run again has chosen these arguments
                stands = is_open and not any(each.choice is attempt.choice for each in same)
            elif name in REPEATABLE:
                stands = False
            elif earlier.outcome == "returned":
                stands = not self._is_asked_anew(earlier, attempt)
            else:  # a success that staff have allowed since puts a failure to rest
                stands = is_open or earlier.known_at > last_return
            if is_claimed or stands:
                yield earlier

    def _is_asked_anew(self, earlier, attempt):
        begun = self.begun[attempt.run_id]
        return any(u == attempt.user and earlier.known_at < at < begun for u, at in self.answers)

    def _check_key(self, attempt):
        """Check that the key stays for as long as the same call has never returned."""
        same = self._same_calls(attempt)
        if same and attempt.choice.name != ONCE and all(e.outcome != "returned" for e in same):
            fault = f"{attempt.choice.id} has not the key of {same[-1].choice.id}"
            self.require(attempt.key == same[-1].key, fault)
        for each in self.attempts:
            if each.key == attempt.key and attempt.choice.name != ONCE:
                self.require(each in same, f"{attempt.choice.id} has the key of another call")

    def _same_calls(self, attempt):
        wanted = attempt.user, attempt.choice.name, attempt.arguments
        return [e for e in self.attempts if (e.user, e.choice.name, e.arguments) == wanted]
