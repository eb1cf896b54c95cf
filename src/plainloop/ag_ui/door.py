"""One request: it starts a turn or answers what waits, and then the run is streamed."""

import contextlib
from collections.abc import AsyncGenerator, Iterable

from ag_ui import core as ag
from ag_ui.encoder import EventEncoder

from plainloop.ag_ui.request import Request
from plainloop.ag_ui.stream import Translator
from plainloop.errors import SetupError
from plainloop.service import START, Caller, Cursor, RunHandle, RunService
from plainloop.service.errors import words_for_caller

HEARTBEAT = b": \n\n"

_encoder = EventEncoder()


async def answer(service: RunService, caller: Caller, body: bytes) -> AsyncGenerator[bytes, None]:
    """Act on a request, and return its server-sent events. A refusal is raised before any."""
    request = Request(body)
    if len(request.answers) > 1:
        raise SetupError("The answers belong to several runs: send those of one run at a time.")
    after = START
    for run_id, answers in request.answers.items():
        run = await service.find(caller, run_id)
        if request.said:  # the message goes on in any case, and withdraws what is still open
            answers.deny.clear()
        try:
            if answers.ids:
                run, after = await service.answer(caller, run, answers)
        except SetupError:
            # What has been withdrawn meanwhile must not keep the client from going on.
            if not request.said and (answers.approve or answers.results):
                raise
    if request.said:
        run, after = await service.start(caller, request.goal, **request.options), START

    shown_id = service.rights.id_for(caller, run.id)
    # JSON goes out only once it is valid.
    translator = Translator(request, shown_id, streams_text=not service.agent.output)
    return _frames(service, caller, run, after, translator)


async def _frames(
    service: RunService, caller: Caller, run: RunHandle, after: Cursor, translator: Translator
) -> AsyncGenerator[bytes, None]:
    yield _encode(translator.start())
    try:
        async with contextlib.aclosing(service.follow(caller, run, after)) as batches:
            async for batch in batches:
                heard = (each for _, event in batch for each in translator.hear(event))
                if frames := _encode(heard) if batch else HEARTBEAT:
                    yield frames
        yield _encode(translator.finish(await service.view(caller, run)))
    except Exception as error:  # the client would take a stream that just stops for a whole one
        yield _encode([ag.RunErrorEvent(message=words_for_caller(error))])


def _encode(events: Iterable[ag.BaseEvent]) -> bytes:
    return "".join(map(_encoder.encode, events)).encode()
