"""One request: it starts a turn or answers what waits, and then the run is streamed."""

import contextlib
from collections.abc import AsyncGenerator, Iterable

from ag_ui import core as ag
from ag_ui.encoder import EventEncoder

from plainloop.ag_ui.request import Request, parts_of
from plainloop.ag_ui.stream import Translator
from plainloop.errors import SetupError
from plainloop.service import START, Caller, Cursor, RunHandle, RunService
from plainloop.service.errors import words_for_caller

MAX_NEW_MESSAGES = 100
HEARTBEAT = b": \n\n"

_encoder = EventEncoder()


async def answer(service: RunService, caller: Caller, body: bytes) -> AsyncGenerator[bytes, None]:
    """Act on a request, and return its server-sent events. A refusal is raised before any."""
    request = Request(body)
    if len(request.answers) > 1:
        raise SetupError("The answers belong to several runs: send those of one run at a time.")
    if request.answers:
        run, after = await _resume(service, caller, request)
    if request.said:
        run, after = await _start(service, caller, request), START

    return _frames(service, caller, run, after, request)


async def _resume(
    service: RunService, caller: Caller, request: Request
) -> tuple[RunHandle, Cursor]:
    [(run_id, answers)] = request.answers.items()
    run = await service.find(caller, run_id)
    if request.said:  # the message withdraws what is still open, with no request to the model
        answers.deny.clear()
    try:
        return await service.answer(caller, run, answers) if answers.ids else (run, START)
    except SetupError:
        # An item that was withdrawn meanwhile must not keep the client from going on.
        if request.said or not (answers.approve or answers.results):
            return run, START
        raise


async def _start(service: RunService, caller: Caller, request: Request) -> RunHandle:
    """Start a turn with the user's last messages, but none that an earlier request has brought."""
    *earlier, last = request.said
    goal = parts_of(last.content)
    for count, message in enumerate(reversed(earlier), 2):
        if await service.has_started(caller, request.key_of(message), request.user):
            break
        if count > MAX_NEW_MESSAGES:
            raise SetupError(f"Send at most {MAX_NEW_MESSAGES} new messages in one request.")
        goal = parts_of(message.content) + goal
    return await service.start(
        caller,
        goal,
        thread=request.input.thread_id,
        user=request.user,
        key=request.key_of(last),
        client_tools=request.tools,
    )


async def _frames(
    service: RunService, caller: Caller, run: RunHandle, after: Cursor, request: Request
) -> AsyncGenerator[bytes, None]:
    shown_id = service.rights.id_for(caller, run.id)
    # JSON goes out only once it is valid.
    translator = Translator(request, shown_id, streams_text=not service.agent.output)
    yield _encode(translator.start())
    try:
        async with contextlib.aclosing(service.follow(caller, run, after)) as batches:
            async for batch in batches:
                heard = (each for _, event in batch for each in translator.hear(event))
                if frames := _encode(heard) if batch else HEARTBEAT:
                    yield frames
        views = [await service.view(caller, run)]
        # The user may have written on while an earlier turn waited for staff or for an event.
        for earlier in await service.gone_on_since(caller, run) if request.asks_again else ():
            views.append(await service.view(caller, earlier, wait=True))
        yield _encode(translator.finish(views))
    except Exception as error:  # the client would take a stream that just stops for a whole one
        yield _encode([ag.RunErrorEvent(message=words_for_caller(error))])


def _encode(events: Iterable[ag.BaseEvent]) -> bytes:
    return "".join(map(_encoder.encode, events)).encode()
