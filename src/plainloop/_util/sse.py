"""Server-sent events, from bytes that may be cut anywhere."""


class EventParser:
    def __init__(self) -> None:
        self._line: list[bytes] = []  # the pieces of a line that has not ended
        self._data: list[bytes] = []  # the data lines of an event that has not ended
        self._after_cr = False

    def feed(self, chunk: bytes) -> list[bytes]:
        """Return the data of each event that this chunk completes."""
        if self._after_cr or b"\r" in chunk:
            skip = self._after_cr and chunk.startswith(b"\n")
            self._after_cr = chunk.endswith(b"\r") if chunk else self._after_cr
            chunk = chunk[skip:].replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        *lines, rest = chunk.split(b"\n")
        if lines:
            lines[0] = b"".join([*self._line, lines[0]]).removeprefix(b"\xef\xbb\xbf")
            self._line.clear()
        self._line.append(rest)

        events, data = [], self._data
        for line in lines:
            if not line:
                if data:
                    events.append(b"\n".join(data))
                    data.clear()
            elif line[:6] == b"data: ":
                data.append(line[6:])
            elif line[:5] == b"data:":
                data.append(line[5:])
            elif line[:8] == b"error: {":  # not in the standard, but llama-server has sent it
                data.append(b'{"error":%b}' % line[7:])
        return events
