"""Takes Python stacks with py-spy, of the ranks that the verdict asks for."""

import shutil
import subprocess
import sys
import sysconfig
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from nccl_exporter.events.base import CollectorHealth, Dropped, Emit
from nccl_exporter.events.probe import Frame, Stack
from nccl_exporter.events.ranks import StackRequest, StackTaken, process_key
from nccl_exporter.parsers.stacks import parse_dump
from nccl_exporter.sources.procfs import Procfs

DEADLINE = 5.0
_LEAST_GAP = 3.0


def find_py_spy() -> str | None:
    beside = f"{Path(sys.executable).parent}:{sysconfig.get_path('scripts')}"
    return shutil.which("py-spy", path=beside) or shutil.which("py-spy")


class StackSource:
    name = "stacks"

    def __init__(self, procfs: str, *, native: bool = False) -> None:
        self._procfs = Procfs(procfs)
        self._native = native
        self._requests: Sequence[StackRequest] = ()
        self._asked = threading.Event()
        self._not_before: dict[str, float] = {}

    def request(self, requests: Sequence[StackRequest]) -> None:
        self._requests = requests
        if requests:
            self._asked.set()

    def run(self, emit: Emit, stop: threading.Event) -> None:
        py_spy = find_py_spy()
        problem = "" if py_spy else "py-spy is not installed"
        while not stop.is_set():
            emit(CollectorHealth(self.name, not problem, problem))
            asked = self._asked.wait(10)
            self._asked.clear()
            self._not_before = {key: at for key, at in self._not_before.items() if at > time.monotonic()}
            if py_spy and not asked and not self._not_before:
                problem = ""  # The processes that it concerned are gone.
            for request in self._requests if py_spy else ():
                if request.key not in self._not_before and not stop.is_set():
                    problem = self._take(str(py_spy), request, emit)
                    emit(CollectorHealth(self.name, not problem, problem))

    def _take(self, py_spy: str, request: StackRequest, emit: Emit) -> str:
        """Returns what is wrong with the collector as a whole, if anything."""
        at = time.monotonic()
        self._not_before[request.key] = at + _LEAST_GAP
        try:
            if process_key(request.pid, self._procfs.stat(request.pid).start_ticks) != request.key.partition("#")[0]:
                return ""
            stack = self._dump(py_spy, request.pid, "--nonblocking")
        except (FileNotFoundError, ProcessLookupError):
            return ""
        except (OSError, ValueError) as error:
            emit(Dropped(self.name, "failed", detail=f"pid {request.pid}: {error}"))
            if isinstance(error, PermissionError):
                self._not_before[request.key] = at + 60
                return "py-spy may not read training processes: it needs SYS_PTRACE"
            return ""
        native: tuple[Frame, ...] = ()
        if self._native and request.stalled:
            try:
                native = self._dump(py_spy, request.pid, "--native").frames
            except (OSError, ValueError) as error:
                emit(Dropped(self.name, "native_failed", detail=f"pid {request.pid}: {error}"))
        emit(StackTaken(key=request.key, at=at, stack=stack, native=native))
        return ""

    def _dump(self, py_spy: str, pid: int, mode: str) -> Stack:
        try:
            # At the deadline py-spy is killed, and the kernel lets go of a process that it had paused.
            done = subprocess.run(
                [py_spy, "dump", "--json", mode, "--pid", str(pid)],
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
        return parse_dump(done.stdout, pid, lambda frame: self._line(pid, frame))

    def _line(self, pid: int, frame: Frame) -> str:
        try:
            return self._procfs.source_line(pid, frame.file, frame.line)
        except (OSError, ValueError):
            return ""
