"""The tables of a SQLite store. `MIGRATIONS[n]` takes a file from format n to format n + 1."""

from plainloop.journal.sqlite.packing import EVENTS

# The events and setups, from the seq {start} on, of the runs that meet {condition}.
COMMITS = f"""
    SELECT {EVENTS}, CAST(setups.body AS BLOB) FROM runs
    CROSS JOIN commits ON key >= (number << 32) + {{start}} AND key < (number + 1) << 32
    LEFT JOIN setups ON digest = setup WHERE events != '' AND {{condition}} ORDER BY turn, key
"""

# A row of `commits` holds the events of one append. Its key is the run's number times 2**32, plus
# the first seq. So the primary key refuses a seq that is taken, and a step writes to no index.
MIGRATIONS = [
    """
    CREATE TABLE runs (
        number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, agent TEXT NOT NULL,
        user TEXT, thread TEXT, turn INTEGER NOT NULL, goal TEXT NOT NULL, outcome TEXT NOT NULL,
        reason TEXT, steps INTEGER NOT NULL, tokens INTEGER NOT NULL, cost_cents REAL,
        seconds REAL NOT NULL, started REAL NOT NULL, updated REAL NOT NULL,
        parent TEXT, unstarted INTEGER NOT NULL, holder TEXT, cancel INTEGER NOT NULL DEFAULT 0
    );
    CREATE UNIQUE INDEX runs_by_thread ON runs (thread, quote(user), turn) WHERE thread IS NOT NULL;
    CREATE INDEX runs_by_user ON runs (user) WHERE user IS NOT NULL;
    CREATE INDEX runs_by_parent ON runs (parent) WHERE parent IS NOT NULL;
    CREATE INDEX runs_not_done ON runs (outcome)
        WHERE outcome = 'running' OR outcome = 'pending' OR outcome = 'escalated';
    CREATE TABLE plainloop_facts (
        id TEXT NOT NULL UNIQUE, owner TEXT NOT NULL, digest TEXT NOT NULL, text TEXT NOT NULL,
        key TEXT, source TEXT, created REAL NOT NULL, embedder TEXT NOT NULL DEFAULT '',
        vector BLOB, UNIQUE (owner, digest), UNIQUE (owner, key)
    );
    CREATE TABLE plainloop_fact_changes (
        seq INTEGER PRIMARY KEY AUTOINCREMENT, owner TEXT NOT NULL, id TEXT NOT NULL
    );
    CREATE INDEX fact_changes_by_owner ON plainloop_fact_changes (owner, seq);
    CREATE TABLE commits (key INTEGER PRIMARY KEY, events TEXT NOT NULL, setup TEXT);
    CREATE TABLE setups (digest TEXT PRIMARY KEY, body TEXT NOT NULL)
    """,
    """
    ALTER TABLE runs RENAME COLUMN cancel TO closed;
    UPDATE runs SET closed = false WHERE closed;
    ALTER TABLE runs ADD COLUMN origin TEXT NOT NULL DEFAULT '';
    ALTER TABLE runs ADD COLUMN key_hash TEXT;
    ALTER TABLE runs ADD COLUMN conversation TEXT;
    ALTER TABLE runs ADD COLUMN metadata TEXT;
    CREATE INDEX runs_at_work ON runs (outcome, turn) WHERE outcome = 'running';
    CREATE UNIQUE INDEX runs_by_key ON runs (key_hash) WHERE key_hash IS NOT NULL;
    CREATE INDEX runs_by_conversation ON runs (conversation, started)
        WHERE conversation IS NOT NULL;
    CREATE TABLE facts (
        id TEXT NOT NULL UNIQUE, owner TEXT NOT NULL, digest TEXT NOT NULL UNIQUE, key TEXT UNIQUE,
        created REAL NOT NULL, embedder TEXT NOT NULL, words INTEGER NOT NULL, vector INTEGER
    );
    CREATE INDEX facts_by_owner ON facts (owner);
    CREATE TABLE slots (number INTEGER PRIMARY KEY, value BLOB NOT NULL);
    CREATE TABLE free_slots (
        size INTEGER, number INTEGER, PRIMARY KEY (size, number)
    ) WITHOUT ROWID;
    CREATE TABLE labels (label TEXT, run_id TEXT, PRIMARY KEY (run_id, label)) WITHOUT ROWID;
    CREATE INDEX labels_by_label ON labels (label);
    CREATE TABLE calls (
        run_id TEXT, call_id TEXT, top_run_id TEXT NOT NULL, conversation TEXT NOT NULL,
        name TEXT NOT NULL, text TEXT NOT NULL, signature TEXT NOT NULL, status TEXT,
        attempt TEXT NOT NULL, idempotency_key TEXT NOT NULL, at REAL NOT NULL,
        item TEXT, kind TEXT, approver TEXT, PRIMARY KEY (run_id, call_id)
    );
    CREATE INDEX calls_by_signature ON calls (conversation, signature, at);
    CREATE INDEX items_by_age ON calls (at) WHERE item IS NOT NULL;
    CREATE INDEX items_by_run ON calls (top_run_id) WHERE item IS NOT NULL;
    CREATE INDEX items_by_tool ON calls (conversation, name) WHERE item IS NOT NULL;
    CREATE TABLE replies (
        reply TEXT NOT NULL, goal TEXT NOT NULL, transcript TEXT NOT NULL, run_id TEXT NOT NULL,
        at REAL NOT NULL, conversation TEXT, answered_at REAL NOT NULL, trusted BOOLEAN NOT NULL
    );
    CREATE INDEX replies_by_exchange ON replies (reply, goal, transcript, at);
    CREATE INDEX replies_by_run ON replies (run_id);
    CREATE TABLE mail (
        number INTEGER PRIMARY KEY AUTOINCREMENT, run_id TEXT, kind TEXT NOT NULL,
        body TEXT, due REAL, key TEXT UNIQUE, waiter TEXT, taken BOOLEAN NOT NULL DEFAULT false,
        created REAL NOT NULL
    );
    CREATE INDEX mail_by_run ON mail (run_id, created);
    CREATE INDEX mail_by_due ON mail (due) WHERE due IS NOT NULL;
    CREATE TABLE pieces (
        run_id TEXT, seq INTEGER, start INTEGER, text TEXT NOT NULL,
        PRIMARY KEY (run_id, seq, start)
    ) WITHOUT ROWID;
    CREATE TABLE shared (name TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;
    CREATE TABLE summaries (
        run INTEGER PRIMARY KEY, updated REAL NOT NULL, is_final BOOLEAN NOT NULL,
        events INTEGER NOT NULL, escalated BOOLEAN NOT NULL, steps INTEGER NOT NULL, cents REAL,
        seconds REAL NOT NULL
    );
    CREATE INDEX summaries_not_final ON summaries (run) WHERE NOT is_final;
    CREATE TABLE tallies (
        run INTEGER, kind TEXT, name TEXT, uses INTEGER NOT NULL, failures INTEGER NOT NULL,
        cents REAL NOT NULL, unpriced INTEGER NOT NULL, seconds REAL NOT NULL,
        PRIMARY KEY (run, kind, name)
    ) WITHOUT ROWID;
    CREATE TABLE decisions (run INTEGER NOT NULL, at REAL NOT NULL, body TEXT NOT NULL);
    CREATE INDEX decisions_by_run ON decisions (run);
    CREATE INDEX decisions_by_time ON decisions (at)
    """,
]
