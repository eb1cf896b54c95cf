"""The tables in PostgreSQL. `MIGRATIONS[n]` takes a database from format n to format n + 1."""

from typing import Any

from plainloop.errors import StoreError

# A row of `plainloop_commits` holds the events of one append, so its key refuses a taken seq.
MIGRATIONS = [
    """
    CREATE TABLE plainloop_format (version integer NOT NULL);
    INSERT INTO plainloop_format VALUES (0);
    CREATE TABLE plainloop_runs (
        number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, id text NOT NULL UNIQUE,
        agent text NOT NULL, "user" text, thread text, turn integer NOT NULL, goal text NOT NULL,
        outcome text NOT NULL, reason text, steps bigint NOT NULL, tokens bigint NOT NULL,
        cost_cents float8, seconds float8 NOT NULL, started float8 NOT NULL,
        updated float8 NOT NULL, parent text, unstarted boolean NOT NULL,
        submitted boolean NOT NULL, holder text, cancel boolean NOT NULL DEFAULT false
    );
    CREATE UNIQUE INDEX ON plainloop_runs (thread, quote_nullable("user"), turn)
        WHERE thread IS NOT NULL;
    CREATE INDEX ON plainloop_runs ("user") WHERE "user" IS NOT NULL;
    CREATE INDEX ON plainloop_runs (parent) WHERE parent IS NOT NULL;
    CREATE INDEX ON plainloop_runs (outcome, number) WHERE outcome <> 'done';
    CREATE TABLE plainloop_commits (
        run bigint, seq integer, events text NOT NULL, setup text, PRIMARY KEY (run, seq)
    );
    CREATE INDEX ON plainloop_commits (setup) WHERE setup IS NOT NULL;
    CREATE TABLE plainloop_setups (digest text PRIMARY KEY, body text NOT NULL)
    """,
]


async def migrate(db: Any) -> None:
    """Of the processes that start together, one does it and the others wait."""
    if await _format(db) < len(MIGRATIONS):
        async with db.transaction():
            await db.execute("SELECT pg_advisory_xact_lock(hashtext('plainloop_format'))")
            for script in MIGRATIONS[await _format(db) :]:
                await db.execute(script)
            await db.execute("UPDATE plainloop_format SET version = $1", len(MIGRATIONS))


async def _format(db: Any) -> int:
    # Not to_regclass, whose cache may not yet know what the process before us has created.
    exists = """
        SELECT true FROM pg_tables
        WHERE tablename = 'plainloop_format' AND schemaname = ANY (current_schemas(false))
    """
    version = await db.fetchval(exists) and await db.fetchval("TABLE plainloop_format")
    if version and version > len(MIGRATIONS):
        raise StoreError(
            f"This database is from a newer plainloop (format {version}): upgrade plainloop."
        )
    return version or 0
