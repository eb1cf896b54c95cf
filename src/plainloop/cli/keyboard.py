"""Reading what a person types: at a prompt, or in a chat also while a run works."""

import contextlib
import queue
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator

from plainloop.cli.terminal import say

EXIT = "/exit"

Steer = Callable[[str], bool]  # passes a line to the run, and tells whether the run will see it


class Keyboard:
    """Reads a line only when it is asked for one, so that piped lines are taken in turn."""

    def ask(self, prompt: str) -> str | None:
        """Read the answer to a prompt, or None at the end of the input."""
        if sys.stdin.isatty():
            say(prompt, end="")
        return self._next_line()

    def next_message(self) -> str | None:
        return self.ask("> ")

    @contextlib.contextmanager
    def steering(self, steer: Steer) -> Iterator[None]:
        """Mark the time during which a run works."""
        yield

    def _next_line(self) -> str | None:
        return _read_line()


class LiveKeyboard(Keyboard):
    """Reads all the time, and passes what is typed while a run works to that run."""

    def __init__(self) -> None:
        self._lines = queue.SimpleQueue[str | None]()
        # Lines that no run took. They are messages, and must never answer a prompt for approval.
        self._too_late = deque[str]()
        self._steer: Steer | None = None
        self._passing_on = threading.Lock()
        threading.Thread(target=self._read, name="plainloop-keyboard", daemon=True).start()

    def next_message(self) -> str | None:
        return self._too_late.popleft() if self._too_late else super().next_message()

    @contextlib.contextmanager
    def steering(self, steer: Steer) -> Iterator[None]:
        self._steer = steer
        try:
            yield
        finally:
            with self._passing_on:
                self._steer = None

    def _read(self) -> None:
        while (line := _read_line()) is not None:
            with self._passing_on:
                if not self._steer:
                    self._lines.put(line)
                elif line == EXIT or (line and not self._steer(line)):
                    self._too_late.append(line)
        self._lines.put(None)

    def _next_line(self) -> str | None:
        while True:  # in short waits, because on Windows a long one does not see Ctrl-C
            with contextlib.suppress(queue.Empty):
                line = self._lines.get(timeout=0.2)
                if line is None:  # the input has ended for later prompts too
                    self._lines.put(None)
                return line


def _read_line() -> str | None:
    line = sys.stdin.readline()
    return line.strip() if line else None
