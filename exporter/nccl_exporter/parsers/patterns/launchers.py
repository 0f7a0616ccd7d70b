"""What starts the ranks and reports their end: torchrun, mp.spawn, DeepSpeed, Lightning, MPI, Slurm, Ray and more."""

import re
from functools import partial

from nccl_exporter.events import summaries
from nccl_exporter.events.logs import Cause, Exit, Role, Severity, Stage
from nccl_exporter.parsers.patterns.context import Context, Match
from nccl_exporter.parsers.patterns.rules import Repeats, Rule, exited, fault, milestone


def _table_rank(found: Match, context: Context) -> None:
    context.record = int(found["rank"]), int(found["local_rank"])


def _table_exit(found: Match, context: Context) -> Exit:
    where = context.where
    where["rank"], where["local_rank"] = context.record or (None, None)
    where["reprint"] = True
    return Exit(code=int(found["code"]), pid=int(found["pid"]), **where)


def _table_traceback(found: Match, context: Context) -> None:
    if context.record and found["quoted"]:
        context.quoted = (*context.record, True)
        context.in_traceback = True
    context.record = None


def _spawned_traceback(found: Match, context: Context) -> None:
    context.quoted = None, int(found["local_rank"]), False


def _rank_ended(found: Match, context: Context) -> Exit | None:
    """Cray's PALS puts the rank before the words: `node: rank 3 died from signal 9`."""
    named = _RANK_BEFORE.search(context.head[-16:])
    if named is None:
        return None
    context.where["rank"], context.where["local_rank"] = int(named[1]), None
    return Exit(code=int(found["code"]) * (-1 if "signal" in found.re.groupindex else 1), **context.where)


DIED = "a worker process died"
_RANK_BEFORE = re.compile(rb": rank (\d{1,7})$")
_fatal = partial(fault, severity=Severity.FATAL)
_stopped = partial(_fatal, cause=Cause.TERMINATED, role=Role.WITNESS)
worker_died = partial(_fatal, cause=Cause.PROCESS_KILLED, role=Role.VICTIM, summary=DIED)
worker_failed = partial(_fatal, cause=Cause.UNKNOWN, role=Role.VICTIM, summary="the launcher reported a failed worker")
_hung = partial(_fatal, cause=Cause.COLLECTIVE_TIMEOUT, role=Role.WITNESS, summary=summaries.NO_HEARTBEAT)
_evicted = partial(fault, cause=Cause.TERMINATED, role=Role.WITNESS, summary=summaries.EVICTED)
_ROW = Repeats.COUNT  # each one sets the scene for the lines after it
EXIT_CODE = r"(?P<code>-?\d{1,3})\b"
_TASKS = r"[\w.\[\],-]{1,200}: tasks? [\d,-]{1,200}: "

RULES = (
    # torchrun
    milestone("Setting OMP_NUM_THREADS environment variable", Stage.LAUNCHED),
    milestone("Starting elastic_operator with launch configs", Stage.LAUNCHED),
    milestone("will restart worker group", Stage.RESTARTED),
    # After a failure it sends SIGTERM. Any other signal is one that it received and passes on.
    _stopped(
        "Sending process ",
        then=r"\d{1,9} closing signal SIG(?:HUP|INT)",
        summary="the launcher was told to stop",
        from_trainer=True,
    ),
    milestone("Sending process ", Stage.STOPPING, then=r"(?P<pid>\d{1,9}) closing signal"),
    exited("failed (exitcode: ", EXIT_CODE + r"\) local_rank: (?P<local_rank>\d{1,4})(?: \(pid: (?P<pid>\d{1,9})\))?"),
    *(
        Rule(
            literal,
            r" {0,8}(?:: )?(?P<rank>\d{1,7}) \(local_rank: (?P<local_rank>\d{1,4})\)",
            _table_rank,
            repeats=_ROW,
        )
        for literal in ("rank  ", "rank :", " rank:")
    ),
    Rule("exitcode", r" {0,4}: " + EXIT_CODE + r" \(pid: (?P<pid>\d{1,9})\)", _table_exit),
    Rule("traceback :", r" (?P<quoted>Traceback)?", _table_traceback, repeats=_ROW),
    worker_failed("ChildFailedError", then=r":|\s*$", from_trainer=True),
    _stopped(" death signal, shutting down", summary="the launcher was told to stop", from_trainer=True),
    _stopped("SignalException: Process ", summary="the launcher was told to stop", from_trainer=True),
    # torch.multiprocessing.spawn
    Rule("-- Process ", r"(?P<local_rank>\d{1,4}) terminated with the following error", _spawned_traceback),
    exited(
        "Exception: process ",
        r"(?P<local_rank>\d{1,4}) terminated with (?:signal SIG(?P<signal>[A-Z]{3,4})|exit code " + EXIT_CODE + ")",
    ),
    milestone("Terminating process ", Stage.STOPPING, then=r"(?P<pid>\d{1,9}) via signal"),
    worker_failed("ProcessRaisedException", then=r"(?!\()", from_trainer=True),
    # DeepSpeed, Accelerate, Lightning
    milestone("dist_world_size=", Stage.LAUNCHED, then=r"(?P<world_size>\d{1,7})"),
    milestone("were not passed to `accelerate launch`", Stage.LAUNCHED),
    worker_failed("Killing subprocess ", then=r"\d", severity=Severity.ERROR, from_trainer=True),
    _stopped("Main process received SIG", summary="the launcher was told to stop"),
    exited("exits with return code = ", EXIT_CODE),
    milestone(" exits successfully", Stage.FINISHED),
    exited("died with <Signals.", r"SIG\w{1,8}: (?P<signal>\d{1,2})>"),
    exited("[rank: ", r"(?P<rank>\d{1,7})\] Child process with PID (?P<pid>\d{1,9}) terminated with code " + EXIT_CODE),
    worker_failed("ssh exited with exit code "),
    # MPI
    exited("noticed that process rank ", r"(?P<rank>\d{1,7}) with PID .{0,200}?exited on signal (?P<signal>\d{1,2})"),
    worker_failed("or more processes exited with non-zero status"),
    Rule(" died from signal ", "(?P<signal>)" + EXIT_CODE, _rank_ended),
    Rule(" exited with code ", EXIT_CODE, _rank_ended),
    exited("KILLED BY SIGNAL: ", r"(?P<signal>\d{1,2})"),
    worker_failed("MPI_ABORT was invoked on rank"),
    worker_failed("BAD TERMINATION OF ONE OF YOUR"),
    # Slurm. A task may be a rank or a whole node's launcher, so its number is not taken for a rank.
    _fatal(
        " CANCELLED AT ", Cause.PROCESS_KILLED, Role.WITNESS, "Slurm lost a node", then=r"\S{1,30} DUE TO NODE FAILURE"
    ),
    _stopped(
        " CANCELLED AT ",
        then=r"\S{1,30} DUE TO (?P<reason>TIME LIMIT|PREEMPTION|JOB REQUEUE)",
        summary="Slurm cancelled the job: {reason}",
    ),
    _stopped(" CANCELLED AT ", then=r"\d{4}-", summary="Slurm cancelled the job"),
    _fatal("srun: error: ", Cause.PROCESS_KILLED, Role.WITNESS, "Slurm lost a node", then="Node failure on"),
    _fatal("srun: error: ", Cause.HOST_OOM, Role.WITNESS, "a task ran out of host memory", then=_TASKS + "Out Of Mem"),
    exited("srun: error: ", _TASKS + "Exited with exit code " + EXIT_CODE),
    *(
        exited("srun: error: ", _TASKS + text, code=-signal)
        for text, signal in (("Aborted", 6), ("Bus error", 7), ("Killed", 9), ("Segmentation", 11), ("Terminated", 15))
    ),
    # PBS, LSF
    _stopped("PBS: job killed: ", then="walltime", summary="PBS ended the job at its time limit"),
    _stopped(
        "TERM_", then="(?P<reason>RUNLIMIT|OWNER|ADMIN|PREEMPT): job killed", summary="LSF ended the job: {reason}"
    ),
    _fatal("TERM_", Cause.HOST_OOM, Role.WITNESS, "LSF ended the job at its memory limit", then="MEMLIMIT: job killed"),
    # Ray
    milestone("Started a local Ray instance", Stage.BEGUN),
    _fatal("node running low on memory", Cause.HOST_OOM, Role.WITNESS, summaries.RAY_FREED_MEMORY),
    _fatal("killed due to memory pressure", Cause.HOST_OOM, Role.WITNESS, summaries.RAY_FREED_MEMORY),
    milestone("x across cluster]", Stage.ABRIDGED),
    worker_died("RayTaskError(", then="ActorDiedError|RayActorError|WorkerCrashedError"),
    worker_failed("RayTaskError(", then="DistBackendError", cause=Cause.NCCL_ERROR, summary="an NCCL call failed"),
    worker_failed("RayTaskError(", cause=Cause.APPLICATION_ERROR, summary="a Ray task raised an exception"),
    worker_died("A worker died or was killed"),
    worker_died("its worker process has died"),
    worker_died("The actor died unexpectedly"),
    worker_died("The worker died unexpectedly"),
    worker_died("has been marked dead because", summary="Ray lost a node"),
    # A job may carry on without that node.
    _evicted("will be terminated soon (reason: ", then=r"[\w-]{0,40}(?i:pod-termination|preempt|spot|evict)"),
    _evicted("node was terminated expectedly"),
    _evicted("node was preempted"),
    milestone("Started training worker group of size ", Stage.SET_UP, then=r"(?P<world_size>\d{1,7})"),
    # Kubernetes
    _evicted("The node was low on resource: "),
    _evicted("ephemeral local storage usage exceeds"),
    _evicted("Preempted in order to admit"),
    exited("command terminated with exit code ", EXIT_CODE),
    # NVIDIA's ft_launcher kills each rank that stands still, so the first to die may only have waited.
    _hung("Did not get subsequent heartbeat. Waited"),
    _hung("Did not get initial heartbeat. Waited"),
    _hung("' has been open for ", then=r"[\d.]{1,20} seconds\. Timeout is"),
    _hung("Was out of section for "),
    _hung("Reaping worker_pid=", then=r".{1,20} Expired timers"),
    # Monarch
    worker_failed("Unhandled mesh failure", summary="Monarch lost an actor"),
    worker_failed("Unhandled monarch error", summary="Monarch lost an actor"),
    # nohup
    milestone("nohup: ignoring input", Stage.BEGUN),
)
