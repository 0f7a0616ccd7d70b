"""The database. Its other modules are functions of a connection, which `Store` runs one at a time."""

from nccl_exporter.responder.store.database import StorageError, Store

__all__ = ["StorageError", "Store"]
