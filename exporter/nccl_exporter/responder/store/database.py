"""Opens the database, and runs each piece of work on it as one transaction, on one thread."""

import asyncio
import fcntl
import os
import sqlite3
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from sqlite3 import Connection
from typing import TypeVar

from nccl_exporter.responder.store import reserve
from nccl_exporter.responder.store.schema import APPLICATION_ID, MIGRATIONS

_T = TypeVar("_T")
FILE_NAME = "incidents.db"
_DELETED_AT_ONCE = 200  # so that no page waits for it


class StorageError(Exception):
    pass


class DiskFull(StorageError):
    pass


class Store:
    def __init__(self, folder: Path, migrations: Sequence[str] = MIGRATIONS) -> None:
        self.path = folder / FILE_NAME
        self.write_failed = False  # at the last try
        self._thread = ThreadPoolExecutor(1, "store")
        try:
            with ExitStack() as stack:
                stack.callback(os.close, _lock(folder))
                _refuse_if_not_ours(self.path, len(migrations))
                connection = sqlite3.connect(self.path, isolation_level=None, check_same_thread=False)
                self._db = stack.enter_context(closing(connection))
                _prepare(self._db, migrations)
                self._held = stack.pop_all()
        except OSError as error:
            raise StorageError(f"cannot use {error.filename or folder}: {error.strerror}") from None
        except sqlite3.Error as error:
            raise StorageError(f"cannot open {self.path}: {error}") from None

    def close(self) -> None:
        self._thread.shutdown()
        self._held.close()

    async def read(self, work: Callable[[Connection], _T]) -> _T:
        return await asyncio.wrap_future(self._thread.submit(self.transact, work, "DEFERRED"))

    async def write(self, work: Callable[[Connection], _T]) -> _T:
        """When this returns, the change outlives a crash or a loss of power."""
        return await asyncio.wrap_future(self._thread.submit(self.transact, work))

    async def delete(self, work: Callable[[Connection, int], _T]) -> _T:
        """As `write`, for work that deletes at most the given number of incidents. It succeeds on a full disk too."""
        return await asyncio.wrap_future(self._thread.submit(self._delete, work))

    def _delete(self, work: Callable[[Connection, int], _T]) -> _T:
        needed = self.transact(reserve.needed_bytes, "DEFERRED")
        try:
            return self.transact(lambda db: work(db, _DELETED_AT_ONCE))
        except DiskFull:
            reserve.release(self.path.parent)
            return self.transact(lambda db: work(db, 1))
        finally:
            reserve.take(self.path.parent, needed)

    def transact(self, work: Callable[[Connection], _T], kind: str = "IMMEDIATE") -> _T:
        changes = self._db.total_changes
        try:
            self._db.execute(f"BEGIN {kind}")
            with self._db:
                result = work(self._db)
        except sqlite3.Error as error:
            self.write_failed |= kind == "IMMEDIATE"
            is_full = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
            raise (DiskFull if is_full else StorageError)(f"the database failed: {error}") from None
        self.write_failed &= self._db.total_changes == changes
        return result


def _lock(folder: Path) -> int:
    """Two responders would each open an incident, and each act on it."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise StorageError(f"another responder is using {folder}") from None
    return descriptor


def _refuse_if_not_ours(path: Path, known_version: int) -> None:
    """From the file's header, since merely opening a database can write to it."""
    if not path.exists():
        return
    with path.open("rb") as file:
        header = file.read(100)
    version, application = int.from_bytes(header[60:64]), int.from_bytes(header[68:72])
    if header and (not header.startswith(b"SQLite format 3\0") or application != APPLICATION_ID):
        raise StorageError(f"{path} is not a responder's database, or is damaged; it was left as it is")
    if version > known_version:
        raise StorageError(f"{path} is of version {version}, which needs a newer nccl-exporter; it was left as it is")


def _prepare(db: Connection, migrations: Sequence[str]) -> None:
    # With a rollback journal the database is one file, whose size is the size that is capped.
    db.executescript("PRAGMA synchronous = EXTRA; PRAGMA foreign_keys = ON; PRAGMA temp_store = MEMORY")
    [version] = db.execute("PRAGMA user_version").fetchone()
    if version < len(migrations):
        steps = "".join(migrations[version:])
        marks = f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {len(migrations)};"
        db.executescript(f"BEGIN; {steps} {marks} COMMIT;")
    if db.execute("PRAGMA auto_vacuum").fetchone() == (0,):
        db.executescript("PRAGMA auto_vacuum = FULL; VACUUM")
