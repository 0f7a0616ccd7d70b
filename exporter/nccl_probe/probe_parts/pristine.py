"""What must be taken at start-up, before gevent or a test's mocks can replace it."""

from _thread import RLock, allocate_lock, get_ident, start_new_thread
from os import environ
from time import monotonic, monotonic_ns, sleep, time

__all__ = [
    "MAIN_THREAD",
    "RLock",
    "allocate_lock",
    "get_ident",
    "give_way",
    "monotonic",
    "monotonic_ns",
    "sleep",
    "start_new_thread",
    "switched_on",
    "time",
]

MAIN_THREAD = get_ident()


def give_way() -> None:
    """Lets a thread that waits for the GIL take it now, between two parts of a long task."""
    sleep(0.0005)


def switched_on() -> bool:
    return environ.get("NCCL_EXPORTER_PROBE", "").strip().lower() not in ("0", "false", "no", "off")
