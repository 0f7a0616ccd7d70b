"""The tables. A change is a new entry at the end of MIGRATIONS; one that was released is never edited."""

APPLICATION_ID = int.from_bytes(b"NCCL")

MIGRATIONS = (
    """
    CREATE TABLE incidents (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        training_namespace TEXT NOT NULL,
        training_job TEXT NOT NULL,
        scheduler_job TEXT NOT NULL,
        began REAL NOT NULL,
        opened REAL NOT NULL,
        idle_until REAL NOT NULL,
        idle_gpus INTEGER NOT NULL,
        outcome TEXT NOT NULL,
        cause TEXT NOT NULL,
        summary TEXT NOT NULL,
        suspect_ranks TEXT NOT NULL,  -- JSON
        suspect_nodes TEXT NOT NULL,  -- JSON
        progress TEXT NOT NULL,
        certainty INTEGER NOT NULL,
        exited_ranks INTEGER NOT NULL
    );
    CREATE INDEX incidents_by_job ON incidents (training_namespace, training_job);
    CREATE INDEX incidents_by_time ON incidents (idle_until);
    CREATE UNIQUE INDEX open_incidents ON incidents (training_namespace, training_job) WHERE outcome = 'open';

    CREATE TABLE named (
        kind TEXT NOT NULL,
        incident INTEGER NOT NULL REFERENCES incidents ON DELETE CASCADE,
        name TEXT NOT NULL,
        node TEXT NOT NULL,
        is_hardware INTEGER NOT NULL,
        PRIMARY KEY (incident, kind, name)
    ) WITHOUT ROWID;
    CREATE INDEX named_by_name ON named (kind, name);

    CREATE TABLE bundles (
        incident INTEGER PRIMARY KEY REFERENCES incidents ON DELETE CASCADE,
        gzipped BLOB NOT NULL
    );

    CREATE TABLE actions (
        id INTEGER PRIMARY KEY,
        incident INTEGER NOT NULL REFERENCES incidents ON DELETE CASCADE,
        time REAL NOT NULL,
        action TEXT NOT NULL,
        target TEXT NOT NULL,
        result TEXT NOT NULL,
        reason TEXT NOT NULL,
        once TEXT UNIQUE  -- what may never be tried twice; a refusal has none
    );
    CREATE INDEX actions_by_incident ON actions (incident);
    CREATE INDEX tries_by_time ON actions (time) WHERE once IS NOT NULL;
    """,
)
