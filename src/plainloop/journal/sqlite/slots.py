"""Slots: bytes in a SQLite file that can be erased one by one, with no trace.

When SQLite moves a row between pages, it may leave a copy behind, even with `secure_delete`. It
moves none in a table that only grows at its end. So a slot is never deleted or resized: it is
overwritten in place, and serves again for a value of the same size.
"""

import hashlib
import sqlite3

import msgspec

PADDING = 64  # texts are padded to a multiple of this, so that free slots soon fit another


def put(db: sqlite3.Connection, value: bytes) -> int:
    """Store a value, and return the number of its slot. Call it in a transaction."""
    size = len(value)
    free = db.execute("SELECT number FROM free_slots WHERE size = ? LIMIT 1", [size]).fetchone()
    if not free:
        number = db.execute("INSERT INTO slots (value) VALUES (?)", [value]).lastrowid
        assert number
        return number
    db.execute("DELETE FROM free_slots WHERE size = ? AND number = ?", [size, free[0]])
    with db.blobopen("slots", "value", free[0]) as blob:
        blob.write(value)
    return int(free[0])


def put_texts(db: sqlite3.Connection, *texts: str | None) -> int:
    encoded = msgspec.json.encode(texts)
    return put(db, encoded + b" " * (-len(encoded) % PADDING))


def read_texts(value: bytes) -> list[str | None]:
    return msgspec.json.decode(value, type=list[str | None])


def erase(db: sqlite3.Connection, number: int) -> None:
    with db.blobopen("slots", "value", number) as blob:
        size = len(blob)
        blob.write(bytes(size))
    db.execute("INSERT INTO free_slots VALUES (?, ?)", [size, number])


def hashed(*names: str) -> str:
    """Hash a name for an index, whose rows do move."""
    return hashlib.sha256(msgspec.json.encode(names)).hexdigest()[:32]


def move_facts_into_slots(db: sqlite3.Connection) -> None:
    """Convert the facts of format 1, whose rows held their own text."""
    columns = "id, owner, digest, text, key, source, created, embedder, vector"
    for row in db.execute(f"SELECT {columns} FROM plainloop_facts ORDER BY created"):
        fact_id, owner, digest, text, key, source, created, embedder, vector = row
        names = hashed(owner), hashed(owner, digest), key and hashed(owner, key)
        numbers = put_texts(db, owner, digest, text, key, source), vector and put(db, vector)
        db.execute(
            "INSERT INTO facts VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            (fact_id, *names, created, embedder, *numbers),
        )
    db.execute("DELETE FROM plainloop_fact_changes")
    db.execute("INSERT INTO plainloop_fact_changes (owner, id) SELECT owner, id FROM facts")
