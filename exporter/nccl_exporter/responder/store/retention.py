"""What is let go of: whatever is too old, and then, while the file is too large, bundles before records."""

from sqlite3 import Connection
from typing import NamedTuple

from nccl_exporter.responder.store.journal import BUDGET_SECONDS

# The budgets are counted from the last hour's actions.
_SETTLED = "outcome != 'open' AND id NOT IN (SELECT incident FROM actions WHERE once IS NOT NULL AND time > :hour_ago)"
_OLD = (
    f"DELETE FROM incidents WHERE id IN (SELECT id FROM incidents WHERE idle_until < :oldest AND {_SETTLED} LIMIT :n)"
)
_TO_MAKE_ROOM = (
    f"""DELETE FROM bundles WHERE incident =
        (SELECT incident FROM bundles JOIN incidents ON id = incident WHERE {_SETTLED} ORDER BY incident LIMIT 1)""",
    f"DELETE FROM incidents WHERE id = (SELECT id FROM incidents WHERE {_SETTLED} ORDER BY id LIMIT 1)",
)


class Retention(NamedTuple):
    seconds: float
    size_bytes: int


def prune(db: Connection, retention: Retention, now: float, most: int) -> bool:
    """Deletes at most `most` incidents or bundles. Returns whether there may be more to do."""
    values = {"oldest": now - retention.seconds, "hour_ago": now - BUDGET_SECONDS, "n": most}
    if db.execute(_OLD, values).rowcount:
        return True
    for _ in range(most):
        if size_bytes(db) <= retention.size_bytes or not any(db.execute(q, values).rowcount for q in _TO_MAKE_ROOM):
            return False
    return True


def size_bytes(db: Connection) -> int:
    pages, free, size = (db.execute(f"PRAGMA {n}").fetchone()[0] for n in ("page_count", "freelist_count", "page_size"))
    return int((pages - free) * size)
