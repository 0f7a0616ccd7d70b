"""From evidence to the whole verdict."""

from msgspec.structs import asdict, replace

from nccl_exporter.blame import causes
from nccl_exporter.blame.evidence import JobEvidence, Sign
from nccl_exporter.blame.excuses import all_spin_too_long, excuse_of_job
from nccl_exporter.blame.failures import root_failure
from nccl_exporter.blame.hardware import with_broken_gpus
from nccl_exporter.blame.kinds import HALTED_STATES, NO_KNOWN_CAUSE, SLOW_STATES, Kind
from nccl_exporter.blame.suspicion import Suspicion
from nccl_exporter.blame.verdict import Status, Verdict
from nccl_exporter.blame.whose_fault import fault_of_failure, fault_of_stall
from nccl_exporter.events.logs import Cause
from nccl_exporter.events.ranks import RankState

# These show that ranks wait, where a log may say only that the watchdog is stuck.
SHOWN_BY_DUMPS = (Kind.HALTED, Kind.ALONE_HALTED, Kind.LEFT_BEHIND, Kind.CYCLE)
# What a job logs when somebody ends it, or when its ranks lose each other as a result.
_OF_THE_END = (*causes.ENDINGS, Cause.RENDEZVOUS_FAILURE)
_STANDING_STILL = (Status.STALLED, Status.PAUSED, Status.STARTING, Status.UNKNOWN)
# Each outweighs all those after it. The responder stores their sum.
_NAMES_SOMETHING, _ALL_IN_SIGHT, _WILL_NOT_CLEAR = 4, 2, 1


def judge(job: JobEvidence, saved: JobEvidence | None = None) -> Verdict:
    """The cost is linear in ranks and groups. `saved` is the job as seen live, before the logs in `job` ended."""
    is_over = job.failure is not Cause.NONE or job.dumps_wait
    verdict = _of_logs_and_dumps(job) if is_over else _of_live_job(job)
    return _beside_saved(verdict, job, saved) if saved else verdict


def _first_that_applies(job: JobEvidence) -> tuple[Kind, Suspicion]:
    if job.mixes_worlds:
        return Kind.NONE, Suspicion()
    doubted: tuple[int, ...] = ()
    for kind in Kind:
        found = kind.row.rule(job) if kind.row.rule and job.failure in kind.row.tried_after else None
        if found is None:
            continue
        # Two devices that failed are still worth naming in what may be a large job.
        if job.is_most(len(found.suspects)) and (job.size_is_sure or kind is not Kind.OWN_FAULT):
            found = replace(found, suspects=())
        if found.names_something or found.sides:
            return kind, replace(found, suspects=tuple(sorted(found.suspects)))
        doubted += found.doubted
    return Kind.NONE, Suspicion(doubted=tuple(sorted(doubted)))


def _of_logs_and_dumps(job: JobEvidence) -> Verdict:
    kind, found = _first_that_applies(job)
    # Such logs have seen no reason for the waiting, and the dumps have seen the waiting itself.
    is_vague = job.failure in (Cause.NONE, Cause.UNKNOWN) or (
        job.failure is Cause.WATCHDOG_HANG and kind in SHOWN_BY_DUMPS
    )
    if found.cause is Cause.NONE:
        found = replace(found, cause=Cause.COLLECTIVE_TIMEOUT if job.dumps_wait and is_vague else job.failure)
    return _verdict(job, Status.ENDING if found.cause is Cause.TERMINATED else Status.FAILED, kind, found)


def _of_live_job(job: JobEvidence) -> Verdict:
    kind, found = _first_that_applies(job) if job.has_signs else (Kind.NONE, Suspicion())
    logged = root_failure(job)
    status = _status(job, found, logged.cause)
    if status in _STANDING_STILL and (excused := excuse_of_job(job, found)):
        paused = _verdict(job, Status.PAUSED, Kind.NONE, Suspicion())
        return replace(paused, excuse=excused[0], excused=excused[1])
    if status is Status.STALLED:
        return _verdict(job, status, *_with_logged_cause(job, kind, found, logged))
    if status is Status.FAILED and logged.suspects:
        return _verdict(job, status, Kind.NAMED_IN_LOGS, logged)
    cause = Cause.NONE
    if status is Status.FAILED:
        cause = Cause.UNKNOWN if logged.cause is Cause.NONE else logged.cause
    elif status is Status.ENDING and logged.cause is Cause.TERMINATED:
        cause = Cause.TERMINATED
    return _verdict(job, status, Kind.NONE, Suspicion(cause=cause))


def _status(job: JobEvidence, found: Suspicion, logged: Cause) -> Status:
    states = job.states
    if states[RankState.TERMINATING]:
        return Status.ENDING
    if job.waiting or found.names_something or all_spin_too_long(job):
        return Status.STALLED
    is_at_work = states[RankState.RUNNING] or states[RankState.STARTING]
    if logged is not Cause.NONE and not is_at_work:
        return Status.ENDING if logged is Cause.TERMINATED else Status.FAILED
    codes = [rank.exit.code for rank in job.ranks if rank.exit]
    if any(codes):
        return Status.FAILED
    if states[RankState.RUNNING]:
        return Status.RUNNING
    if not states or states[RankState.UNKNOWN] or job.is_blind or job.unseen or job.mixes_worlds:
        return Status.UNKNOWN
    if is_at_work:
        return Status.STARTING
    return Status.ENDED if len(codes) == len(job.ranks) else Status.PAUSED


def _with_logged_cause(job: JobEvidence, kind: Kind, found: Suspicion, logged: Suspicion) -> tuple[Kind, Suspicion]:
    """A logged fault is the cause of a stall if its rank holds the job up, or died of it while not waiting."""
    if logged.suspects and logged.cause not in causes.NO_FAULT:
        if logged.suspects == found.suspects and found.cause is Cause.NONE:
            return kind, replace(found, cause=logged.cause)
        dead = tuple(rank.rank for rank in job.select(logged.suspects) if rank.exit and rank.shows(Sign.HALTED))
        if kind is Kind.NONE and dead == logged.suspects:
            return Kind.NAMED_IN_LOGS, logged
    return kind, replace(found, cause=Cause.COLLECTIVE_TIMEOUT) if found.cause is Cause.NONE else found


def _verdict(job: JobEvidence, status: Status, kind: Kind, found: Suspicion) -> Verdict:
    found, is_stall = with_broken_gpus(job, found), status is Status.STALLED
    suspects = job.select(found.suspects)
    by_state = (state.value for state in HALTED_STATES if any(rank.state is state for rank in suspects))
    may_clear = is_stall and any(rank.state in SLOW_STATES for rank in job.ranks)
    certainty = (
        (_NAMES_SOMETHING if found.names_something else 0)
        + (0 if job.unseen else _ALL_IN_SIGHT)
        + (0 if may_clear else _WILL_NOT_CLEAR)
    )
    # Ranks that spin wait only once some rank is seen to hold them up, or they have all spun for too long.
    waits = {Sign.WAITING, Sign.CONNECTING}
    if found.suspects or all_spin_too_long(job):
        waits.add(Sign.SPINNING)
    return Verdict(
        **asdict(found),
        status=status,
        kind=kind,
        stall_cause=kind.row.label or next(by_state, NO_KNOWN_CAUSE),
        fault=fault_of_stall(job, kind, found) if is_stall else fault_of_failure(found),
        nodes=_nodes(job, found),
        may_clear=may_clear,
        certainty=certainty,
        waiters=tuple(sorted(rank.rank for rank in job.ranks if not rank.signs.isdisjoint(waits))),
    )


def _nodes(job: JobEvidence, found: Suspicion) -> tuple[str, ...]:
    return tuple(sorted({found.broken_node, *(rank.node for rank in job.select(found.suspects))} - {""}))


def _beside_saved(logged: Verdict, job: JobEvidence, saved: JobEvidence) -> Verdict:
    """Which stands: the verdict on the live job, or that on its logs. A stall can clear, and the job then fail."""
    live = _of_live_job(saved)
    if not logged.failed:
        return live if live.failed else logged
    logged = replace(logged, nodes=_nodes(saved, logged))
    if live.status is not Status.STALLED:
        return logged
    if not live.names_something:
        if logged.cause not in causes.OF_WAITING:
            return live if logged.cause in _OF_THE_END else logged
        # The logs and dumps may show ranks that were out of sight. The live view may clear one that they would name.
        _, together = _first_that_applies(JobEvidence.join(saved, job))
        return logged if logged.suspects and together.suspects == logged.suspects else live
    if logged.cause in causes.OF_WAITING or not logged.suspects:
        return live
    if logged.suspects == live.suspects or logged.cause in causes.OF_WORK:
        return logged
    # The log blames another rank for how the job ended. That settles nothing if the suspect was only busy.
    if any(rank.state is RankState.BUSY for rank in saved.select(live.suspects)):
        return _verdict(job, logged.status, Kind.NONE, Suspicion(cause=logged.cause))
    return live
