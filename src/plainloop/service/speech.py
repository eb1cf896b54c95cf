"""A run as plain text, for a client that shows each piece as it comes and cannot take it back."""

from plainloop.events import (
    Event,
    Noted,
    Queued,
    Received,
    Replied,
    RequestFailed,
    Resumed,
    TextDelta,
)


class Speech:
    """Works out what to send next, so that nothing is said twice.

    Each reply is a paragraph. When a request breaks off, its retry may say the same again, and the
    client gets only the rest. If it says anything else, what the client has is void.
    """

    def __init__(self) -> None:
        self.is_void = False  # nothing more is sent once it is
        self._sent: list[str] = []
        self._paragraph = ""  # the last that was sent
        self._draft = ""  # the text of the request under way
        self._begun = ""  # the part of an answer that was cut off at the output limit
        # While the client has all of the draft: the pieces that neither text above holds yet.
        self._recent: list[str] | None = None
        self._has_spoken = False  # the request under way has added to what was sent
        self._is_broken_off = False  # the paragraph ends in text that no later request has repeated

    @property
    def text(self) -> str:
        """Return all that was sent."""
        return "".join(self._sent)

    def hear(self, event: Event) -> str:
        """Take in an event, and return the text to send for it."""
        if isinstance(event, TextDelta):
            return self._hear_text(event.text)
        self._take_stock()
        match event:
            case RequestFailed() | Queued() | Resumed() | Noted(why="refused"):
                self._is_broken_off |= self._has_spoken
                self._has_spoken = False
                self._draft = ""
            case Noted(why="cut_off"):
                self._begun = self._answer()
                self._has_spoken = False
                self._draft = ""
            case Noted() | Received() | Replied(calls=[_, *_]):
                self._has_spoken = False
                self._begun = self._draft = ""
        return ""

    def finish(self, answer: str) -> str:
        """Return what the client still lacks of the run's last words."""
        self._take_stock()
        # A thought with no opening tag streams before the answer, in the same reply.
        was_said = self._has_spoken and self._paragraph.endswith(f"\n{answer}")
        rest = "" if was_said else self._advance_to(answer)
        self.is_void |= self._is_broken_off
        return rest

    def _hear_text(self, piece: str) -> str:
        if self._recent is not None:
            self._recent.append(piece)
            self._sent.append(piece)
            return piece
        self._draft += piece
        if self._begun.startswith(self._draft):
            return ""
        return self._advance_to(self._answer())

    def _advance_to(self, text: str) -> str:
        if text.startswith(self._paragraph):
            news = text[len(self._paragraph) :]
        elif self._paragraph.startswith(text):
            return ""
        else:
            news = f"\n\n{text}"
            self.is_void |= self._is_broken_off
        if self.is_void:
            return ""
        self._has_spoken |= bool(news) or self._is_broken_off
        self._is_broken_off = False
        self._paragraph = text
        self._recent = []
        self._sent.append(news)
        return news

    def _answer(self) -> str:
        # Asked to go on with an answer that was cut off, a model may start it again instead.
        return self._begun + self._draft.removeprefix(self._begun)

    def _take_stock(self) -> None:
        recent = "".join(self._recent or ())
        self._has_spoken |= bool(recent)
        self._paragraph += recent
        self._draft += recent
        self._recent = None
