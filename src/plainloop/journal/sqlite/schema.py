"""The tables of a SQLite store. `MIGRATIONS[n]` takes a file from format n to format n + 1."""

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
]
