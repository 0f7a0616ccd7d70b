"""Takes Python stacks with py-spy, of the ranks that the verdict asks for."""

import shutil
import subprocess
import sys
import sysconfig
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from nccl_exporter.events.base import CollectorHealth, Dropped, Emit
from nccl_exporter.events.probe import Frame, Stack
from nccl_exporter.events.ranks import LoaderSeen, StackRequest, StackTaken, process_key
from nccl_exporter.parsers.frames import at_a_batch
from nccl_exporter.parsers.stacks import parse_dump
from nccl_exporter.sources.base import Focus, Source, poll
from nccl_exporter.sources.pids import OutOfSight, Pids
from nccl_exporter.sources.procfs import Procfs
from nccl_probe.probe_parts.procfs import LOADER_WORKER

DEADLINE = 5.0
_LEAST_GAP = 3.0
_IDLE_SECONDS = 10.0
_MOST_WORKERS = 16


def find_py_spy() -> str | None:
    beside = f"{Path(sys.executable).parent}:{sysconfig.get_path('scripts')}"
    return shutil.which("py-spy", path=beside) or shutil.which("py-spy")


class StackSource(Source):
    name = "stacks"

    def __init__(self, procfs: str, *, native: bool = False) -> None:
        self._procfs = Procfs(procfs)
        self._pids = Pids(self._procfs)
        self._native = native
        self._requests: Sequence[StackRequest] = ()
        self._asked = threading.Event()
        self._not_before: dict[str, float] = {}
        self._problems: dict[str, str] = {}  # by process

    def steer(self, focus: Focus) -> None:
        self._requests = focus.stack_requests
        if self._requests:
            self._asked.set()

    def run(self, emit: Emit, stop: threading.Event) -> None:
        py_spy = find_py_spy()
        poll(lambda emit: self._pass(py_spy, emit, stop), emit, stop)

    def _pass(self, py_spy: str | None, emit: Emit, stop: threading.Event) -> float:
        if py_spy is None:
            emit(CollectorHealth(self.name, False, "py-spy is not installed"))
            return _IDLE_SECONDS
        emit(self._health())
        asked = self._asked.wait(_IDLE_SECONDS)
        self._asked.clear()
        self._not_before = {key: at for key, at in self._not_before.items() if at > time.monotonic()}
        wanted = {request.name for request in self._requests if asked} | self._not_before.keys()
        self._problems = {key: problem for key, problem in self._problems.items() if key in wanted}
        for request in self._requests:
            if request.name not in self._not_before and not stop.is_set():
                self._problems[request.name] = self._take(py_spy, request, emit)
                emit(self._health())
        return 0

    def _health(self) -> CollectorHealth:
        problem = next(filter(None, self._problems.values()), "")
        return CollectorHealth(self.name, not problem, problem)

    def _take(self, py_spy: str, request: StackRequest, emit: Emit) -> str:
        """Returns what is wrong with the collector as a whole, if anything."""
        at = time.monotonic()
        self._not_before[request.name] = at + _LEAST_GAP
        try:
            if process_key(request.pid, self._procfs.stat(request.pid).start_ticks) != request.key.partition("#")[0]:
                return ""
            if request.of_workers:
                emit(self._look_at_workers(py_spy, request))
                return ""
            own_pid = self._pids.own(request.pid)
            stack = self._dump(py_spy, request.pid, own_pid, "--nonblocking")
        except OutOfSight as error:
            self._not_before[request.name] = at + 60
            return f"py-spy cannot be given a pid: {error}"
        except (FileNotFoundError, ProcessLookupError):
            return ""
        except (OSError, ValueError) as error:
            emit(Dropped(self.name, "failed", detail=f"pid {request.pid}: {error}"))
            if isinstance(error, PermissionError):
                self._not_before[request.name] = at + 60
                return "py-spy may not read training processes: it needs SYS_PTRACE"
            return ""
        native: tuple[Frame, ...] = ()
        if self._native and request.stalled:
            try:
                native = self._dump(py_spy, request.pid, own_pid, "--native").frames
            except (OSError, ValueError) as error:
                emit(Dropped(self.name, "native_failed", detail=f"pid {request.pid}: {error}"))
        emit(StackTaken(key=request.key, at=at, stack=stack, native=native))
        return ""

    def _look_at_workers(self, py_spy: str, request: StackRequest) -> LoaderSeen:
        workers = []
        for pid in self._procfs.family(request.pid)[1:]:
            with suppress(OSError):
                if (stat := self._procfs.stat(pid)).comm == LOADER_WORKER:
                    if stat.state == "Z":
                        return LoaderSeen(key=request.key, has_died=True)
                    workers.append(pid)
        # A worker with nothing to do polls its queue.
        for pid in sorted(workers, key=lambda pid: self._procfs.call(pid) == "socket")[:_MOST_WORKERS]:
            with suppress(OSError, ValueError):
                if frames := at_a_batch(self._dump(py_spy, pid, self._pids.own(pid), "--nonblocking").frames):
                    return LoaderSeen(key=request.key, frames=frames)
        return LoaderSeen(key=request.key)

    def _dump(self, py_spy: str, pid: int, own_pid: int, mode: str) -> Stack:
        try:
            # At the deadline py-spy is killed, and the kernel lets go of a process that it had paused.
            done = subprocess.run(
                [py_spy, "dump", "--json", mode, "--pid", str(own_pid)],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=DEADLINE,
            )
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"py-spy took over {DEADLINE:g} s") from None
        if done.returncode:
            message = done.stderr.decode(errors="replace").strip().partition("\n")[0]
            denied = b"ermission" in done.stderr or b"not permitted" in done.stderr
            raise PermissionError(message) if denied else ValueError(message)
        return parse_dump(done.stdout, own_pid, lambda frame: self._line(pid, frame))

    def _line(self, pid: int, frame: Frame) -> str:
        try:
            return self._procfs.source_line(pid, frame.file, frame.line)
        except (OSError, ValueError):
            return ""
