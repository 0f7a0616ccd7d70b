"""`nccl-exporter doctor`: what this node lets the exporter see, and how to fix what it does not."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

from nccl_exporter.collectors import COLLECTORS
from nccl_exporter.commands.status import ask_daemon, look_around
from nccl_exporter.outputs.status import Check, print_checks
from nccl_exporter.outputs.summary import JobSummary, NodeSummary
from nccl_exporter.settings import Settings
from nccl_exporter.sources.procfs import Procfs

_CAPABILITY_BITS = {"SYS_PTRACE": 19, "DAC_READ_SEARCH": 2}
_DAC_OVERRIDE = 1


def run(settings: Settings) -> int:
    """Exit status 1 when something needs fixing."""
    summary = look_around(settings, seconds=8)
    try:
        daemon = ask_daemon(settings)
    except OSError:
        daemon = None
    # The daemon is what pages, and it may follow other logs than this look does.
    jobs = {job.title: job for view in (summary, daemon) if view for job in view.jobs}
    checks = [*_daemon(settings, daemon), *_collectors(settings, summary), *_access(settings), *_jobs(jobs.values())]
    print_checks(checks)
    return int(any(check.level == "FIX" for check in checks))


def _daemon(settings: Settings, daemon: NodeSummary | None) -> Iterator[Check]:
    where = "{}:{}".format(*settings.address)
    if daemon is None:
        yield Check("note", "daemon", f"None answers plain HTTP at {where}. Start one with `nccl-exporter`.")
        return
    yield Check("ok", "daemon", f"Version {daemon.version} answers at {where}.")
    for problem in daemon.blind_spots():
        yield Check("FIX", "daemon", f"In the daemon, {problem}.")


def _collectors(settings: Settings, summary: NodeSummary) -> Iterator[Check]:
    reports = {collector.name: collector for collector in summary.collectors}
    for name, collector in COLLECTORS.items():
        report, purpose = reports.get(name), collector.summary
        if name not in settings.collectors:
            yield Check("note", name, f"Off. --collector.{name} would {purpose}.")
        elif report is None:
            yield Check("FIX", name, "It did not answer in time: a mount, driver or API server may be hung.")
        elif report.up:
            yield Check("ok", name, f"Can {purpose}.")
        elif report.expected:
            yield Check("FIX", name, f"Cannot {purpose}: {report.detail}. {collector.remedy}")
        else:
            yield Check("note", name, f"Nothing to read: {report.detail}.")
    if "logs" in settings.collectors and not settings.logs:
        yield Check("note", "logs", "No --logs is set, so only the files in which ranks' output ends are followed.")


def _access(settings: Settings) -> Iterator[Check]:
    """What will stand in the way once another user's job starts."""
    if "processes" not in settings.collectors:
        if not settings.probe_dir:
            yield Check("FIX", "ranks", "No rank can be seen: switch on --collector.processes, or set --probe.dir.")
        return
    status = Path("/proc/self/status").read_text()
    held = int(status.partition("CapEff:")[2].split()[0], 16)
    held |= (held >> _DAC_OVERRIDE & 1) << _CAPABILITY_BITS["DAC_READ_SEARCH"]
    if missing := [name for name, bit in _CAPABILITY_BITS.items() if not held >> bit & 1]:
        yield Check(
            "note", "access", f"Without {' and '.join(missing)}, only the jobs of uid {os.geteuid()} can be read."
        )
        if _text("/proc/sys/kernel/yama/ptrace_scope") not in ("", "0") and "SYS_PTRACE" in missing:
            yield Check(
                "note", "access", "Yama forbids py-spy, so only ranks with a probe have stacks. Add SYS_PTRACE."
            )
    else:
        yield Check("ok", "access", "May look into every user's processes.")
    if _text("/proc/self/attr/current").endswith("(enforce)"):
        yield Check("note", "access", "AppArmor confines this process and may hide jobs: run it unconfined.")
    if not Procfs(settings.procfs).is_host:
        yield Check(
            "note", "access", "Only this PID namespace is in sight. On Kubernetes, set hostPID or use --probe.dir."
        )


def _text(path: str) -> str:
    try:
        return Path(path).read_text().strip("\0\n ")
    except OSError:
        return ""


def _jobs(jobs: Collection[JobSummary]) -> Iterator[Check]:
    for job in jobs:
        probed = sum(rank.basis == "probe" for rank in job.ranks)
        if job.cannot_page:
            yield Check("FIX", "job", f"{job.title}: a hang would not be seen from this node: {job.cannot_page}.")
        for trouble in job.unreadable_recorders:
            yield Check("FIX", "job", f"{job.title}: {trouble}. See NcclRecorderUnreadable in the runbooks.")
        if not job.cannot_page and not job.unreadable_recorders:
            yield Check("ok", "job", f"{job.title}: {len(job.ranks)} ranks in sight, {probed} with sequence numbers.")
        if job.unreadable_recorders or not job.cannot_page:
            yield from (Check("note", "job", f"{job.title}: {reason}.") for reason in job.partial)
    if not jobs:
        yield Check("note", "job", "No training job is in sight. Launch one with `nccl-exporter run -- torchrun ...`.")
