"""Draw a bar chart as a PNG file, from lines of "label number" on standard input.

    ... | python3 chart.py chart.png

It needs no library, since a command sees only the system's Python. The bars have no labels, so it
prints their order.
"""

import struct
import sys
import zlib
from pathlib import Path

WIDTH, BAR, GAP = 400, 30, 10
BLUE, WHITE = b"\x25\x63\xeb", b"\xff\xff\xff"


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png(rows):
    header = struct.pack(">IIBBBBB", WIDTH, len(rows), 8, 2, 0, 0, 0)
    pixels = zlib.compress(b"".join(b"\0" + row for row in rows))
    parts = [chunk(b"IHDR", header), chunk(b"IDAT", pixels), chunk(b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(parts)


pairs = [line.rsplit(maxsplit=1) for line in sys.stdin if line.strip()]
values = {label: float(number) for label, number in pairs}
rows = [WHITE * WIDTH] * GAP
for value in values.values():
    length = round(WIDTH * max(value, 0) / max(values.values()))
    rows += [BLUE * length + WHITE * (WIDTH - length)] * BAR + [WHITE * WIDTH] * GAP
Path(sys.argv[1]).write_bytes(png(rows))
print("Bars from the top:", ", ".join(values))
