"""Runs the checks in their order, within the time limit, and gathers the report."""

import platform
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec import Struct

from nccl_exporter import __version__
from nccl_exporter.selftest import checks
from nccl_exporter.selftest.bench import Bench, Failed, Joined, OutOfTime, Skipped
from nccl_exporter.selftest.daemon import PrivateDaemon
from nccl_exporter.selftest.jobs import JobError
from nccl_exporter.selftest.machine import survey
from nccl_exporter.text import printable

# With the time to end every process, the command takes under 5 minutes.
_TIME_LIMIT = 270.0


class _Session(NamedTuple):
    """Checks that share a job. One that leaves it hung comes last."""

    name: str
    checks: dict[str, checks.Check]
    ranks: int = 0  # as many as the machine allows
    timing: bool = False


_SESSIONS = (
    _Session(
        "plain",
        {
            "sequence_numbers": checks.sequence_numbers,
            "nvml": checks.nvml_view,
            "sleeping_rank": checks.sleeping_rank,
            "odd_call": checks.odd_call,
        },
    ),
    _Session("timed", {"latency": checks.latency, "hung_kernel": checks.hung_kernel}, timing=True),
    _Session("timeout", {"watchdog_timeout": checks.watchdog_timeout}),
    _Session("probed", {"step_time": checks.step_time}, ranks=1),
)
CHECK_COUNT = sum(len(session.checks) for session in _SESSIONS)


class Outcome(Struct, frozen=True):
    name: str
    result: Literal["passed", "failed", "skipped"]
    detail: str
    seconds: float


class Report(Struct, kw_only=True):
    schema_version: int = 1
    version: str = __version__
    system: str = f"{platform.system()} {platform.release()} {platform.machine()}"
    python: str | None = None  # these six are None until they are known
    torch: str | None = None
    backend: str | None = None  # nccl or gloo
    implementation: str | None = None  # the backend's own name, such as nccl2
    gpus: int | None = None
    gpu_model: str | None = None
    checks: list[Outcome] = []
    error: str | None = None  # why it could not run, or not to the end

    @property
    def exit_status(self) -> int:
        return 1 if any(check.result == "failed" for check in self.checks) else 2 if self.error else 0


def run_checks(python: str, probe: Path, report: Report, tell: Callable[[str], None]) -> None:
    """Fills in the report as it goes. `probe` is the probe's folder, inside one that may be written in."""
    deadline = time.monotonic() + _TIME_LIMIT
    tell(f"Asking {python} for its PyTorch")
    machine = survey(python, probe.with_name("survey"))
    report.python, report.torch, report.backend = machine.python, machine.torch, machine.backend
    report.gpus, report.gpu_model = machine.gpus, machine.gpu_model
    with PrivateDaemon(probe.parent) as daemon:
        bench = Bench(python, machine, daemon, probe, deadline)
        for session in _SESSIONS:
            _run_session(bench, session, report, tell)


def _run_session(bench: Bench, session: _Session, report: Report, tell: Callable[[str], None]) -> None:
    with ExitStack() as stack:
        joined: Joined | None = None
        for name, check in session.checks.items():
            tell(f"[{len(report.checks) + 1}/{CHECK_COUNT}] {name} on {bench.machine.backend}")
            began = time.monotonic()
            result: Literal["passed", "failed", "skipped"]
            try:
                if joined is None:
                    joined = _start(bench, session, stack, report)
                result, detail = "passed", check(bench, joined)
            except Skipped as reason:
                result, detail = "skipped", str(reason)
            except (Failed, JobError, OutOfTime) as reason:
                result, detail = "failed", str(reason)
                if bench.is_out_of_time:
                    result, detail = "skipped", "the time was up"
                    report.error = f"it did not finish within {_TIME_LIMIT:.0f} s"
            report.checks.append(Outcome(name, result, printable(detail, 800), round(time.monotonic() - began, 1)))


def _start(bench: Bench, session: _Session, stack: ExitStack, report: Report) -> Joined:
    """If not even the first job starts, nothing has been learnt about the daemon."""
    try:
        joined = stack.enter_context(bench.job(session.name, ranks=session.ranks, timing=session.timing))
    except JobError as error:
        if report.implementation is None and not _starts_without_probe(bench):
            raise OSError(f"a job on {bench.machine.backend} does not start, even without the probe: {error}") from None
        raise
    report.implementation = bench.backend
    return joined


def _starts_without_probe(bench: Bench) -> bool:
    try:
        with bench.job("bare", probe=False):
            return True
    except (JobError, OutOfTime):
        return False
