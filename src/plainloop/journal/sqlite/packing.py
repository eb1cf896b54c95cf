"""Compressing the earlier commits of a long run, which repeat each other.

A pack holds the events of several commits in a row, under the key of the last. The others stay as
empty rows, so that their seqs stay taken.
"""

import itertools
import sqlite3
import zlib

EVENTS_PER_PACK = 100
MAX_COMMIT_CHARACTERS = 100_000  # a larger one is left as it is, since runs wait meanwhile

# A row's events as JSON, whether or not it is a pack.
EVENTS = "CASE typeof(events) WHEN 'blob' THEN unpacked(events) ELSE CAST(events AS BLOB) END"

_EARLIER = f"""
    SELECT key, CAST(events AS BLOB),
    setup IS NULL AND typeof(events) = 'text' AND length(events) <= {MAX_COMMIT_CHARACTERS}
    FROM commits WHERE key > ?1 >> 32 << 32 AND key < ?1 ORDER BY key DESC
"""


def pack_before(db: sqlite3.Connection, key: int) -> None:
    """Pack the plain commits just before this one. Call it in a transaction."""
    earlier = db.execute(_EARLIER, [key])
    rows = list(itertools.takewhile(lambda row: row[2], earlier))[::-1]
    earlier.close()
    if len(rows) < 2:
        return
    keys = [row[0] for row in rows]
    events = b",".join(body[1:-1] for _, body, _ in rows)
    pack = zlib.compress(b"[" + events + b"]", level=1)
    # Unlike an update, deleting frees the rows' pages.
    db.execute("DELETE FROM commits WHERE key BETWEEN ? AND ?", [keys[0], keys[-1]])
    db.executemany("INSERT INTO commits VALUES (?, '', NULL)", zip(keys[:-1]))
    db.execute("INSERT INTO commits VALUES (?, ?, NULL)", [keys[-1], pack])


def unpacked(pack: bytes) -> bytes:
    try:
        return zlib.decompress(pack)
    except zlib.error:
        return pack  # which is then reported like any other damaged commit
