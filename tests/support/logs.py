"""The log source with no threads and a clock that the test moves."""

import os
from contextlib import suppress

from nccl_exporter.events.base import Dropped
from nccl_exporter.events.files import LogClosed, LogRead, ProcessLog
from nccl_exporter.events.logs import LogEvent
from nccl_exporter.sources.logs.follower import Follower


class Line(LogEvent, frozen=True, kw_only=True):
    text: bytes


class LineScanner:
    """Makes an event of every line."""

    overlong_lines = 0

    def __init__(self):
        self._rest = b""

    def feed(self, chunk):
        *lines, self._rest = (self._rest + chunk).split(b"\n")
        return [Line(text=line) for line in lines]

    def peek(self):
        return []

    def finish(self):
        return [Line(text=self._rest)] if self._rest else []


class _ManualThread:
    def __init__(self, threads):
        self._threads = threads

    def start(self, work):
        self.work = work
        self._threads.append(self)

    def stop(self):
        self._threads.remove(self)
        self.work.close()

    def wake(self):
        pass

    def join(self, deadline):
        pass

    def problem(self, now):
        return None


class Tailer:
    """By default it has no inotify, like a daemon on a network file system."""

    def __init__(self, *patterns, replay_bytes=1 << 30, capacity=100, scanner=LineScanner, watch=lambda *_: None):
        self.events = []
        self.threads = []
        self.now = 0.0
        self.follower = Follower(
            [str(pattern) for pattern in patterns],
            self.events.append,
            scanner,
            replay_bytes,
            capacity,
            new_thread=lambda: _ManualThread(self.threads),
            watch=watch,
        )

    def tick(self, seconds=15.0):
        """Let time pass, search, read all there is, and return the new lines."""
        self.now += seconds
        start = len(self.events)
        for thread in self.threads:
            while thread.work.step(self.now) <= 0:
                pass
        self.health, self.totals = self.follower.review(self.now)
        return self.lines(start)

    def lines(self, start=0):
        return [line.text.decode(errors="replace") for read in self.reads(start) for line in read.events]

    def reads(self, start=0):
        return [event for event in self.events[start:] if isinstance(event, LogRead)]

    def dropped(self):
        return [event.reason for event in self.events if isinstance(event, Dropped)]

    def closed(self):
        return [event.path for event in self.events if isinstance(event, LogClosed)]

    def close(self):
        self.follower.close()


def append(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(data.encode() if isinstance(data, str) else data)
    return path


def process_log(file, name="/in/container.log"):
    status = os.fstat(file.fileno())
    return ProcessLog((status.st_dev, status.st_ino), name, f"/proc/self/fd/{file.fileno()}")


def open_under(folder, pid="self"):
    """The files under `folder` that a process holds open."""
    links = []
    for fd in os.listdir(f"/proc/{pid}/fd"):
        with suppress(FileNotFoundError):  # It was closed meanwhile.
            links.append(os.readlink(f"/proc/{pid}/fd/{fd}"))
    return [link for link in links if link.startswith(f"{folder}/")]
