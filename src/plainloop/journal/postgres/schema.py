"""The tables in PostgreSQL. `MIGRATIONS[n]` takes a database from format n to format n + 1."""

from typing import Any

from plainloop.errors import StoreError
from plainloop.journal import format1

# The events and setups, from the seq {start} on, of the runs that meet {condition}.
COMMITS = """
    SELECT convert_to(events, 'UTF8'), convert_to(body, 'UTF8') FROM plainloop_runs
    JOIN plainloop_commits ON run = number LEFT JOIN plainloop_setups ON digest = setup
    WHERE {condition} AND seq >= {start} ORDER BY turn, seq
"""
MIGRATION_SECONDS = 3600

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
    """
    ALTER TABLE plainloop_runs RENAME COLUMN cancel TO closed;
    UPDATE plainloop_runs SET closed = false WHERE closed;
    ALTER TABLE plainloop_runs ADD COLUMN origin text NOT NULL DEFAULT '';
    ALTER TABLE plainloop_runs ADD COLUMN key_hash text;
    ALTER TABLE plainloop_runs ADD COLUMN conversation text;
    ALTER TABLE plainloop_runs ADD COLUMN metadata text;
    CREATE INDEX ON plainloop_runs (number) WHERE outcome = 'running' AND turn >= 0;
    CREATE UNIQUE INDEX ON plainloop_runs (key_hash) WHERE key_hash IS NOT NULL;
    CREATE INDEX ON plainloop_runs (conversation, started)
        WHERE conversation IS NOT NULL;
    CREATE TABLE plainloop_labels (label text, run_id text, PRIMARY KEY (run_id, label));
    CREATE INDEX ON plainloop_labels (label);
    CREATE TABLE plainloop_calls (
        run_id text, call_id text, top_run_id text NOT NULL, conversation text NOT NULL,
        name text NOT NULL, text text NOT NULL, signature text NOT NULL, status text,
        attempt text NOT NULL, idempotency_key text NOT NULL, at float8 NOT NULL,
        item text, kind text, approver text, PRIMARY KEY (run_id, call_id)
    );
    CREATE INDEX ON plainloop_calls (conversation, signature, at);
    CREATE INDEX ON plainloop_calls (at) WHERE item IS NOT NULL;
    CREATE INDEX ON plainloop_calls (top_run_id) WHERE item IS NOT NULL;
    CREATE INDEX ON plainloop_calls (conversation, name) WHERE item IS NOT NULL;
    CREATE TABLE plainloop_replies (
        reply text NOT NULL, goal text NOT NULL, transcript text NOT NULL, run_id text NOT NULL,
        at float8 NOT NULL, conversation text, answered_at float8 NOT NULL, trusted boolean NOT NULL
    );
    CREATE INDEX ON plainloop_replies (reply, goal, transcript, at);
    CREATE INDEX ON plainloop_replies (run_id);
    CREATE TABLE plainloop_mail (
        number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, run_id text, kind text NOT NULL,
        body text, due float8, key text UNIQUE, waiter text, taken boolean NOT NULL DEFAULT false,
        created float8 NOT NULL
    );
    CREATE INDEX ON plainloop_mail (run_id, created);
    CREATE INDEX ON plainloop_mail (due) WHERE due IS NOT NULL;
    -- One round trip, but two snapshots: the second sees a message that the update waited for.
    CREATE FUNCTION plainloop_close_mailbox(text, boolean) RETURNS SETOF plainloop_mail AS $$
    BEGIN
        UPDATE plainloop_runs SET closed = $2 WHERE id = $1;
        RETURN QUERY SELECT * FROM plainloop_mail WHERE run_id = $1 AND NOT taken;
    END $$ LANGUAGE plpgsql VOLATILE;
    CREATE UNLOGGED TABLE plainloop_pieces (
        run_id text, seq integer, start integer, text text NOT NULL,
        PRIMARY KEY (run_id, seq, start)
    );
    CREATE UNLOGGED TABLE plainloop_leases (
        name text PRIMARY KEY, is_worker boolean NOT NULL, expires timestamptz NOT NULL
    );
    DROP TABLE IF EXISTS plainloop_pgqueuer, plainloop_pgqueuer_log, plainloop_pgqueuer_statistics,
        plainloop_pgqueuer_schedules;
    DROP FUNCTION IF EXISTS plainloop_fn_pgqueuer_changed;
    DROP TYPE IF EXISTS plainloop_pgqueuer_status;
    CREATE TABLE plainloop_shared (name text PRIMARY KEY, value text NOT NULL);
    CREATE TABLE plainloop_summaries (
        run bigint PRIMARY KEY REFERENCES plainloop_runs ON DELETE CASCADE,
        updated float8 NOT NULL, is_final boolean NOT NULL, events integer NOT NULL,
        escalated boolean NOT NULL, steps bigint NOT NULL, cents float8, seconds float8 NOT NULL
    );
    CREATE INDEX ON plainloop_summaries (run) WHERE NOT is_final;
    CREATE TABLE plainloop_tallies (
        run bigint NOT NULL REFERENCES plainloop_runs ON DELETE CASCADE, kind text NOT NULL,
        name text NOT NULL, uses integer NOT NULL, failures integer NOT NULL,
        cents float8 NOT NULL, unpriced integer NOT NULL, seconds float8 NOT NULL
    );
    CREATE INDEX ON plainloop_tallies (run);
    CREATE TABLE plainloop_decisions (
        run bigint NOT NULL REFERENCES plainloop_runs ON DELETE CASCADE, at float8 NOT NULL,
        body text NOT NULL
    );
    CREATE INDEX ON plainloop_decisions (run);
    CREATE INDEX ON plainloop_decisions (at);
    CREATE TABLE plainloop_texts (
        run bigint PRIMARY KEY REFERENCES plainloop_runs ON DELETE CASCADE, text text NOT NULL,
        trigrams integer[] NOT NULL
    );
    CREATE INDEX ON plainloop_texts USING gin (trigrams) WITH (gin_pending_list_limit = 256)
    """,
]


def spelled(sql: str) -> str:
    """Put this database's table names into a shared statement."""
    return sql.replace("{p}", "plainloop_")


async def migrate(db: Any) -> None:
    """Bring the tables up to date. Of the processes that start together, one does and all wait."""
    if await _format(db) == len(MIGRATIONS):
        return
    async with db.transaction():
        await db.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
        lock = "SELECT pg_advisory_xact_lock(hashtext('plainloop_format'))"
        await db.execute(lock, timeout=MIGRATION_SECONDS)
        found = await _format(db)
        for script in MIGRATIONS[found:]:
            await db.execute(script, timeout=MIGRATION_SECONDS)
        if found == 1:
            await _index_format_1(db)
        await db.execute("UPDATE plainloop_format SET version = $1", len(MIGRATIONS))


async def _index_format_1(db: Any) -> None:
    affected = spelled(format1.AFFECTED_RUNS.replace("{run_of_commit}", "run"))
    commits = spelled(COMMITS.format(condition=format1.IN_TEAM, start=0))
    for (run_id,) in await db.fetch(affected, timeout=MIGRATION_SECONDS):
        for sql, values in format1.index_team(run_id, await db.fetch(commits, run_id)):
            await db.execute(spelled(sql), *values)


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
