"""The pieces of a reply, from a worker's stream to a follower."""

import asyncio

from plainloop.events import Event, Replied, Requested, TextDelta
from plainloop.journal import open_journal
from plainloop.runs.live_text import TextReader, TextWriter, WorkerStream

REQUEST = Requested(10, 10, None, run_id="r", seq=4)


class Unrelated(Event, frozen=True):
    pass


def texts(events):
    return [event.text for event in events if isinstance(event, TextDelta)]


async def follow(*steps):
    """Put each event into a worker's stream, or call it. List what a follower sees after each."""
    journal = open_journal(":memory:")
    writer = TextWriter(journal)
    stream, reader, seen = WorkerStream(writer), TextReader(journal, [REQUEST]), []
    stream.put(REQUEST)
    for step in steps:
        if callable(step):
            await step(journal)
            continue
        stream.put(TextDelta(step, run_id="r") if isinstance(step, str) else step)
        await writer.finish()
        seen += texts(await reader.read() if isinstance(step, str) else reader.completed([step]))
    return seen, await journal.read_pieces("r", REQUEST.seq, 0)


def test_an_event_stored_during_a_request_does_not_cut_its_text_off():
    steps = "One, ", Unrelated(run_id="r", seq=5), "two", Replied("One, two.", run_id="r", seq=6)
    assert asyncio.run(follow(*steps)) == (["One, ", "two", "."], [])


def test_text_that_was_lost_is_made_up_for_from_the_reply():
    async def lose_the_next(journal):
        await journal.add_pieces([("r", REQUEST.seq, 5, "")])

    steps = "One, ", lose_the_next, "two, ", "three.", Replied("One, two, three.", run_id="r")
    seen, _ = asyncio.run(follow(*steps))
    assert [text for text in seen if text] == ["One, ", "two, three."]
