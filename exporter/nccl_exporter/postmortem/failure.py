"""The latest failure in a job's logs, flattened into findings that can be weighed against each other."""

import signal
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from nccl_exporter.events.logs import Cause, Exit, Fault, Role, SeqNums, Severity, Trait
from nccl_exporter.state.episodes import Episode, Sighting
from nccl_exporter.state.job_log import JobLog

_CRASHES = (signal.SIGKILL, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)
_NO_TRAPS = ("illegal memory", "misaligned", "memory access fault", "ILLEGAL_ADDRESS", "device-side assert")
_STOPS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class Finding(Struct, frozen=True, gc=False):
    sighting: Sighting
    cause: Cause
    role: Role
    severity: Severity
    summary: str
    rank: int | None

    @property
    def is_exit(self) -> bool:
        return isinstance(self.sighting.event, Exit)

    @property
    def traps(self) -> bool:
        return self.has(Trait.TRAPS)

    @property
    def fault(self) -> Fault | None:
        return self.sighting.event if isinstance(self.sighting.event, Fault) else None

    @property
    def blames(self) -> tuple[int, ...]:
        return self.fault.blames if self.fault else ()

    def has(self, trait: Trait) -> bool:
        return self.fault is not None and self.fault.trait is trait


class Failure:
    """Everything that the latest episodes hold. `whole_job` says that no rank's output is missing."""

    def __init__(self, log: JobLog, *, whole_job: bool, last_run_only: bool = False) -> None:
        self.log = log
        self.whole_job = whole_job
        self.episodes = [each for each in log.latest_episodes() if not (last_run_only and each.next_run)]
        if whole_job and all(each.was_stepped_past() for each in self.episodes if each.severity):
            self.episodes = [each for each in self.episodes if not each.severity]
        current = set(map(id, self.episodes))
        self.timeouts = [known for known in log.timeouts(whole_job=whole_job) if id(known.episode) in current]
        self.counters = [known for known in log.counters() if id(known.episode) in current]
        self.timed_out = {known.rank for known in self.timeouts if known.rank is not None}
        self.findings = [finding for episode in self.episodes for finding in self._findings(episode)]
        for known in self.timeouts:
            self._add(known.sighting, Cause.COLLECTIVE_TIMEOUT, Role.WITNESS, "timed out", known.rank)
        for counters in self.counters:
            if counters.event.failed_seq is not None:
                summary = "the watchdog gave up on an operation"
                self._add(counters.sighting, Cause.COLLECTIVE_TIMEOUT, Role.VICTIM, summary, counters.event.rank)
        for episode in self.episodes:
            if episode.before is not None:
                self.findings += self._not_survived(episode.before)
        self.findings.sort(key=lambda finding: finding.sighting.order)
        self.trapped: list[Finding] = []  # the CUDA errors of kernels that gave up waiting
        if any(finding.traps for finding in self.findings):
            self._explain_traps()

    @cached_property
    def workers_of_launchers(self) -> list[int]:
        """How many workers each launcher stopped or found dead; 0 where it does not say who died."""
        counts = []
        for episode in self.episodes:
            if episode.stopped_pids:
                exits = [seen.event for seen in episode.exits.values() if isinstance(seen.event, Exit)]
                pids = {event.pid for event in exits if event.pid is not None}
                counts.append(len(episode.stopped_pids | pids) if pids else 0)
        return counts

    @cached_property
    def stated_size(self) -> int:
        """A lower bound on the world size, from the logs' word and from the workers that one launcher had."""
        workers = self.workers_of_launchers
        return max(self.log.world_size or 0, workers[0] if len(workers) == 1 else 0)

    @cached_property
    def size(self) -> int:
        return max(self.stated_size, max({*self.log.ranks(), *self.timed_out}, default=0) + 1)

    @cached_property
    def victims(self) -> set[int]:
        """Ranks known to have been waiting for another."""
        victims = set(self.timed_out)
        for finding in self.findings:
            event = finding.sighting.event
            if isinstance(event, Fault):
                victims.update(event.clears)
            rank = event.group_rank if finding.rank is None and isinstance(event, Fault) else finding.rank
            # The watchdog aborts a rank that waits, and that rank's own lines may have been lost.
            is_aborted = isinstance(event, Exit) and _signal_of(event.code) == signal.SIGABRT and bool(self.timeouts)
            has_waited = finding.role is Role.VICTIM or (finding.cause is Cause.COLLECTIVE_TIMEOUT and finding.severity)
            if rank is not None and (is_aborted or (has_waited and finding.cause in _FROM_WAITING)):
                victims.add(rank)
        for known in self.counters:
            counters = known.event
            if counters.rank is not None and awaited_by(counters) is not None:
                victims.add(counters.rank)
        return victims

    def _explain_traps(self) -> None:
        """A kernel's own line is buffered on the GPU, so it may come after its error, or in another file."""
        for at, finding in enumerate(self.findings):
            if finding.cause is Cause.CUDA_ERROR and not any(word in finding.summary for word in _NO_TRAPS):
                self.trapped.append(finding)
                self.findings[at] = replace(finding, cause=Cause.COLLECTIVE_TIMEOUT, role=Role.VICTIM)
        if self.trapped:
            self.findings = [replace(each, severity=Severity.FATAL) if each.traps else each for each in self.findings]

    def _add(self, sighting: Sighting, cause: Cause, role: Role, summary: str, rank: int | None) -> None:
        self.findings.append(Finding(sighting, cause, role, Severity.FATAL, summary, rank))

    def _findings(self, episode: Episode) -> list[Finding]:
        findings = []
        for (_, severity, *_), sighting in episode.faults.items():
            event = sighting.event
            assert isinstance(event, Fault)
            rank = self.log.rank_of(sighting, whole_job=self.whole_job)
            findings.append(Finding(sighting, event.cause, event.role, severity, event.summary, rank))
        for sighting in episode.exits.values():
            event = sighting.event
            assert isinstance(event, Exit)
            cause, role = _meaning(event.code)
            if event.pid in episode.stopped_pids:
                cause, role = Cause.UNKNOWN, Role.VICTIM
            rank = self.log.rank_of(sighting, whole_job=self.whole_job)
            findings.append(Finding(sighting, cause, role, Severity.FATAL, describe_exit(event.code), rank))
        if any(finding.cause is not Cause.UNKNOWN for finding in findings):
            # A traceback stands in for its exception, which may have turned out to be harmless.
            findings = [f for f in findings if f.cause is not Cause.UNKNOWN or f.severity is Severity.FATAL]
        if (
            episode.stopped_pids
            and all(finding.severity is Severity.HINT for finding in findings)
            and not self.timeouts
        ):
            summary = "the launcher stopped its workers"
            findings.append(Finding(episode.first, Cause.UNKNOWN, Role.VICTIM, Severity.ERROR, summary, None))
        return findings

    def _not_survived(self, before: Episode) -> list[Finding]:
        """Steps from other ranks can follow a fatal error. It was fatal if nothing else explains the end."""
        errors = [finding for finding in self._findings(before) if finding.role is Role.ORIGIN]
        if self.timeouts:
            # Only an uncaught exception has PyTorch's prefix, and a rank that lived would have timed out too.
            uncaught = [error for error in errors if error.sighting.event.rank is not None]
            return [error for error in uncaught if error.rank not in self.timed_out and len(self.timed_out) > 1]
        unexplained = all(finding.role is Role.VICTIM for finding in self.findings)
        return errors if unexplained and any(finding.is_exit for finding in self.findings) else []


_FROM_WAITING = (Cause.COLLECTIVE_TIMEOUT, Cause.NETWORK_ERROR, Cause.NCCL_ERROR, Cause.RENDEZVOUS_FAILURE)


def awaited_by(counters: SeqNums) -> int | None:
    """The collective that a rank was waiting in when it logged these counters."""
    completed = counters.last_completed or 0
    return counters.failed_seq or (completed + 1 if (counters.last_enqueued or 0) > completed else None)


def _signal_of(code: int) -> int:
    """Launchers report a signal as a negative code. Shells add 128 to it, and an exit status wraps at 256."""
    return -code if code < 0 else code - 128 if 128 < code < 160 else 256 - code if 240 < code < 255 else 0


def _meaning(code: int) -> tuple[Cause, Role]:
    number = _signal_of(code)
    if number in _CRASHES:
        return Cause.PROCESS_KILLED, Role.ORIGIN
    if number in _STOPS:
        return Cause.TERMINATED, Role.VICTIM
    # The watchdog aborts the ranks that wait, and an exception's exit code says nothing of its reason.
    return Cause.PROCESS_KILLED if number else Cause.APPLICATION_ERROR, Role.VICTIM


def describe_exit(code: int) -> str:
    try:
        return f"ended by {signal.Signals(_signal_of(code)).name} (exit code {code})"
    except ValueError:
        return f"exited with code {code}"
