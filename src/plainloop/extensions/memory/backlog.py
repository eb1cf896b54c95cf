"""The runs of a user that nothing was learned from, for their next run to make up for.

It is one shared value in the journal's store. It holds only ids, so deleting a run is enough.
"""

from collections.abc import Collection

import msgspec

from plainloop._util.text import head, short_hash
from plainloop.errors import UnknownRun
from plainloop.extensions.memory.extraction import MAX_READ_TOKENS, users_words
from plainloop.run import Run
from plainloop.runs.load import load_state

MAX_RUNS = 10  # the oldest drops out, so words that a provider refuses cannot block it for good


class Backlog(msgspec.Struct):
    run_ids: list[str] = []
    timeouts: int = 0  # extractions in a row that had not finished when the run stopped waiting


async def read(run: Run) -> Backlog:
    return _decode(await run.config.journal.get(_name(run)))


async def missed_words(run: Run, backlog: Backlog) -> dict[str, str]:
    """Read what the user said in each of these runs, oldest first."""
    missed = {}
    for run_id in backlog.run_ids:
        try:
            state = await load_state(run.config.journal, run_id)
        except UnknownRun:
            missed[run_id] = ""
        else:
            missed[run_id] = head("\n".join(users_words(state).values()), MAX_READ_TOKENS)
    return missed


async def update(run: Run, *, made_up: Collection[str], failed: bool, timed_out: bool) -> None:
    """Take out the runs that are made up for, and add this one if it has failed."""
    journal = run.config.journal
    while True:
        stored = await journal.get(_name(run))
        backlog = _decode(stored)
        run_ids = [each for each in backlog.run_ids if each not in (*made_up, run.state.id)]
        if failed:
            run_ids.append(run.state.id)
        changed = Backlog(run_ids[-MAX_RUNS:], backlog.timeouts + 1 if timed_out else 0)
        encoded = msgspec.json.encode(changed).decode() if run_ids else None
        if encoded == stored or await journal.swap(_name(run), stored, encoded):
            return


def _decode(stored: str | None) -> Backlog:
    return msgspec.json.decode(stored or "{}", type=Backlog)


def _name(run: Run) -> str:
    started = run.state.started
    return "unlearned " + short_hash(repr((started.agent, started.origin, started.user)))
