"""Room on the disk that is set aside for SQLite's journal, without which nothing can be deleted safely."""

import os
from contextlib import suppress
from pathlib import Path
from sqlite3 import Connection

FILE_NAME = "incidents.reserve"
_FOR_A_RECORD, _CHUNK = 256 * 1024, 16 * 1024


def needed_bytes(db: Connection) -> int:
    """To delete any one incident. The journal holds the pages that are freed, and those that move into the gap."""
    [largest] = db.execute("SELECT max(length(gzipped)) FROM bundles").fetchone()
    return _FOR_A_RECORD + 2 * int(largest or 0)


def take(folder: Path, size: int) -> None:
    """As much of it as there is room for."""
    with suppress(OSError), (folder / FILE_NAME).open("ab", buffering=0) as file:
        while file.tell() < size:
            file.write(os.urandom(_CHUNK))  # Zeros take no room where the file system compresses.


def release(folder: Path) -> None:
    with suppress(OSError):
        (folder / FILE_NAME).unlink()
