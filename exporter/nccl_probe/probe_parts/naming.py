"""The name of the probe's thread, by which the daemon finds it."""

from contextlib import suppress

THREAD_NAME = "nccl_probe"


def name_thread(name: str) -> None:
    with suppress(OSError), open("/proc/thread-self/comm", "wb", buffering=0) as file:
        file.write(name.encode())
