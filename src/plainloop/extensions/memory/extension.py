"""The extension behind `Agent(memory=...)`.

With a hosted model, facts are extracted from the user's words beside the answer. Any other model
works on one request at a time, so it reads the run afterwards. Facts are stored once it is done.
"""

import asyncio
import logging

from plainloop._util.redaction import describe
from plainloop.errors import RunBusy, SetupError, Stop
from plainloop.events import Event, Note, Recalled, Received, Remembered, Started
from plainloop.extensions.asides import ask_aside, ask_beside
from plainloop.extensions.memory import backlog, extraction, recall
from plainloop.messages import Usage, Value
from plainloop.models.model import Model
from plainloop.protocols import Fact, FactMemory
from plainloop.run import Extension, Run

log = logging.getLogger("plainloop")

GRACE_SECONDS = 2  # how long an answer waits for an extraction that is still under way
# A model that always needs longer would never learn, so now and then a run waits this long.
LONG_GRACE_SECONDS = 15
LONG_GRACE_EVERY = 3  # timeouts in a row
USUAL_EXTRACTION = Usage(1000, 200)
BUDGET_SHARE = 0.2  # if an extraction takes more of what is left, the answer goes first
MANY_KEYS = 40  # a memory lists no more, so beyond this the nearest facts' keys are added


class Extracted(Event, frozen=True):
    """Facts were found beside the answer. They are stored only if the run gets done."""

    read: tuple[str, ...]  # the ids of the user's words
    facts: tuple[Note, ...]

    def __str__(self) -> str:
        return " · ".join(fact.text for fact in self.facts) or "nothing to remember"


class Learning(Value, frozen=True):
    recalled: Recalled | None = None  # at the start of the run
    read: tuple[str, ...] = ()
    facts: tuple[Note, ...] = ()
    remembered: bool = False


class Remembering(Extension[Learning]):
    events = (Extracted,)

    def __init__(self, memory: FactMemory) -> None:
        self.memory = memory

    def initial(self) -> Learning:
        return Learning()

    def fold(self, folded: Learning, event: Event) -> Learning:
        match event:
            case Recalled() if not folded.recalled:
                return folded.replace(recalled=event)
            case Extracted(read=read, facts=facts):
                return folded.replace(read=folded.read + read, facts=folded.facts + facts)
            case Remembered():
                return folded.replace(remembered=True)
        return folded

    async def check_start(self, user: str | None) -> None:
        if user is None and await self.memory.ahas_users():
            raise SetupError(
                "This memory holds named users, so say whose run it is: user=, or --user."
            )

    async def aclose(self) -> None:
        await self.memory.aclose()

    async def before(self, run: Run) -> None:
        conversation = run.state.conversation
        if _is_anonymous_client(run) or not run.state.goal:
            return
        has_just_begun = conversation.ends_with_goal or bool(conversation.handoffs)
        is_new = has_just_begun and not run.folded(self).recalled
        told = recall.facts_told(conversation)
        if not (is_new or told):
            return
        try:
            recalled = await run.observe(Recalled, lambda: self._look(run, told, is_new=is_new))
        except LookupError:  # a replay, of a run that did not look here
            return
        for correction in recall.corrections(recalled, told):
            run.record(correction)

    def on_request(self, run: Run) -> None:
        if _learns(run) and _has_room_to_spare(run):
            self._start_extraction(run)

    async def after(self, run: Run) -> None:
        if not _learns(run) or run.folded(self).remembered:
            return
        timed_out = False
        if self._recalled(run).beside:
            timed_out = not await self._finish_extractions(run)
            facts, failed = run.folded(self).facts, bool(self._unread(run))
        else:
            found = await self._extract_after(run)
            facts, failed = found or (), found is None
        await run.change(
            Remembered, lambda: self._store(run, facts, failed=failed, timed_out=timed_out)
        )

    # Recalling.

    async def _look(self, run: Run, told: dict[int, list[str]], *, is_new: bool) -> Recalled:
        """Read all that the run needs from the memory, and from the backlog."""
        state, user = run.state, run.context.user
        assert state.goal
        recalled = Recalled((), beside=_can_extract_beside(run))
        try:
            forgotten = await recall.find_forgotten(self.memory, user, told)
            recalled = recalled.replace(forgotten=forgotten)
            if not is_new:
                return recalled
            facts = await self.memory.arelevant(state.goal.text, user=user)
            recalled = recalled.replace(facts=recall.not_yet_told(facts, told))
            if _learns(run):
                keys = await self._keys(state.goal.text, user, facts)
                missed = await backlog.missed_words(run, await backlog.read(run))
                recalled = recalled.replace(keys=keys, missed=missed)
        except RunBusy:
            raise
        except Exception as error:
            log.warning("Run %s goes on without its memory: %s", state.id, describe(error))
        return recalled

    async def _keys(self, goal: str, user: str | None, relevant: list[Fact]) -> tuple[str, ...]:
        newest = await self.memory.akeys(user=user)
        nearest = relevant
        if len(newest) >= MANY_KEYS:
            nearest = await self.memory.arecall(goal, 5, user=user)
        return tuple(dict.fromkeys([*(fact.key for fact in nearest if fact.key), *newest]))

    def _recalled(self, run: Run) -> Recalled:
        return run.folded(self).recalled or Recalled(())

    # Extracting.

    def _unread(self, run: Run) -> dict[str, str]:
        words = self._recalled(run).missed | extraction.users_words(run.state)
        read = run.folded(self).read
        return {name: text for name, text in words.items() if name not in read}

    def _start_extraction(self, run: Run) -> None:
        """Start on the unread words, unless that is under way, or has failed with this model."""
        if not self._recalled(run).beside or _under_way(run):
            return
        unread = self._unread(run)
        name = f"{extraction.PURPOSE} {run.state.conversation.model.name} {list(unread)}"
        if unread and name not in run.tasks:
            run.start_task(name, self._extract_beside(run, unread))

    async def _extract_beside(self, run: Run, words: dict[str, str]) -> None:
        found = [fact.key for fact in run.folded(self).facts if fact.key]
        keys = list(dict.fromkeys([*found, *self._recalled(run).keys]))
        aside = extraction.aside_on_words(run.state, keys, [w for w in words.values() if w])
        facts = extraction.facts_in(await ask_beside(run, aside), keys)
        if facts is not None:
            run.record(Extracted(tuple(words), facts))

    async def _finish_extractions(self, run: Run) -> bool:
        """Wait a little for what is left to extract, and tell whether that was long enough."""
        self._start_extraction(run)
        if not _under_way(run):
            return True
        timeouts = (await backlog.read(run)).timeouts
        is_patient = timeouts % LONG_GRACE_EVERY == LONG_GRACE_EVERY - 1
        try:
            async with asyncio.timeout(LONG_GRACE_SECONDS if is_patient else GRACE_SECONDS):
                while tasks := _under_way(run):
                    await asyncio.wait(tasks)
                    self._start_extraction(run)
        except TimeoutError:
            return False
        return True

    async def _extract_after(self, run: Run) -> tuple[Note, ...] | None:
        recalled = self._recalled(run)
        missed = [words for words in recalled.missed.values() if words]
        try:
            reply = await ask_aside(run, extraction.aside_on_run(run.state, recalled.keys, missed))
        except Stop as stop:  # a ceiling or a guard
            log.warning("Run %s cannot ask what to remember: %s", run.state.id, stop)
            return None
        return extraction.facts_in(reply, recalled.keys)

    # Storing.

    async def _keys_learned_since(self, run: Run) -> set[str]:
        """Find the keys of what was said after this run's words, as while it waited."""
        state, keys = run.state, set()
        said_at = max(e.at for e in state.events if isinstance(e, Started | Received))
        for fact in await self.memory.afacts(user=state.started.user, limit=MANY_KEYS):
            if fact.key and fact.created > said_at and fact.source != state.id:
                sources = await run.config.journal.runs(id=fact.source) if fact.source else []
                if not sources or sources[0].started > said_at:
                    keys.add(fact.key)
        return keys

    async def _store(
        self, run: Run, facts: tuple[Note, ...], *, failed: bool, timed_out: bool
    ) -> Remembered:
        state = run.state
        kept = []
        try:
            overtaken = await self._keys_learned_since(run) if facts and state.resumed else ()
            for fact in (fact for fact in facts if fact.key not in overtaken):
                await self.memory.aremember(
                    fact.text, user=state.started.user, key=fact.key, source=state.id
                )
                kept.append(fact)
        except RunBusy:
            raise
        except Exception as error:
            log.warning("Run %s could not update the memory: %s", state.id, describe(error))
            failed = True
        missed = self._recalled(run).missed
        if failed:
            log.warning("The user's next run will learn what run %s could not.", state.id)
        if failed or missed:
            made_up = () if failed else missed
            await backlog.update(run, made_up=made_up, failed=failed, timed_out=timed_out)
        return Remembered(tuple(kept))


def _is_anonymous_client(run: Run) -> bool:
    """Tell whether the caller is one of a server's clients, who would all share one memory."""
    return run.top.state.started.served and run.context.user is None


def _learns(run: Run) -> bool:
    """Tell whether the run has a user's words to learn from. A sub-agent's goal is a model's."""
    return bool(run.state.goal) and not (run.state.started.parent or _is_anonymous_client(run))


def _can_extract_beside(run: Run) -> bool:
    is_hosted = isinstance(run.model, Model) and not run.model.embedded
    return is_hosted and not run.config.effects.is_rehearsal


def _has_room_to_spare(run: Run) -> bool:
    state = run.state
    spent = state.total()
    cents = state.conversation.model.cost_cents(USUAL_EXTRACTION, assumed=True) or 0
    spare_cents = BUDGET_SHARE * (state.budget.max_cost_cents - spent.bound_cents)
    spare_tokens = BUDGET_SHARE * (state.budget.max_tokens - spent.bound_tokens)
    return cents <= spare_cents and USUAL_EXTRACTION.total_tokens <= spare_tokens


def _under_way(run: Run) -> list[asyncio.Task[None]]:
    ours = (task for name, task in run.tasks.items() if name.startswith(f"{extraction.PURPOSE} "))
    return [task for task in ours if not task.done()]
