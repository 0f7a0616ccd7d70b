"""Inference servers: vLLM and SGLang."""

import re

from nccl_exporter.events import summaries
from nccl_exporter.events.logs import Cause, Fault, Role, Severity, Stage, Trait
from nccl_exporter.parsers.patterns.context import Context, Match
from nccl_exporter.parsers.patterns.launchers import DIED, EXIT_CODE, worker_died, worker_failed
from nccl_exporter.parsers.patterns.rules import Rule, exited, fault, milestone

# Each engine numbers its workers from 0.
_LATER_ENGINE = re.compile(rb"_DP[1-9]|EngineCore_[1-9]| pid=.{0,200} pid=")


def _numbered_worker_died(found: Match, context: Context) -> Fault:
    is_global = not _LATER_ENGINE.search(context.head)
    context.where["rank"], context.where["local_rank"] = int(found["rank"]) if is_global else None, None
    return Fault(
        cause=Cause.PROCESS_KILLED,
        role=Role.ORIGIN if is_global else Role.VICTIM,
        severity=Severity.FATAL,
        summary=DIED,
        trait=Trait.SEEN_TO_DIE,
        **context.where,
    )


RULES = (
    exited(" died, exit code: ", "(?!-15)" + EXIT_CODE),  # a clean shutdown ends its workers with SIGTERM
    Rule("Worker proc VllmWorker-", r"(?P<rank>\d{1,4}) died unexpectedly", _numbered_worker_died),
    worker_died("died unexpectedly, shutting down"),
    worker_died("scheduler is dead"),
    worker_failed("RuntimeError: cancelled", severity=Severity.ERROR, summary="a worker was told to stop waiting"),
    worker_failed("EngineDeadError", then=":"),
    # The traceback beside each of these was caught, but only to be logged before the end.
    worker_failed("EngineCore encountered a fatal error"),
    worker_failed("EngineCore failed to start"),
    worker_failed("Engine background task failed"),
    worker_failed(", terminating server process"),
    worker_failed("Scheduler hit an exception"),
    worker_failed("Engine core initialization failed", then=r"\. See"),
    worker_died("Received sigquit from a child process"),
    fault(
        "RPC call to ",
        Cause.COLLECTIVE_TIMEOUT,
        Role.WITNESS,
        summaries.VLLM_SILENT,
        then=r"\w{1,60} timed out",
    ),
    fault(
        "atchdog timeout (self.watchdog_timeout=",
        Cause.WATCHDOG_HANG,
        Role.WITNESS,
        summaries.SGLANG_WATCHDOG,
        then=r"(?![\d.]{1,20}, self\.soft=True)",
        severity=Severity.FATAL,
    ),
    milestone("vLLM API server version ", Stage.BEGUN),
    milestone("] server_args=ServerArgs(", Stage.BEGUN),
    milestone("Avg generation throughput: ", Stage.SERVING, then=r"(?!0\.0 )\d"),
    milestone("gen throughput (token/s): ", Stage.SERVING),
    milestone('" 400 Bad Request', Stage.SERVING),
    milestone("API server: shutdown triggered", Stage.SHUTTING_DOWN),
    milestone("Shutting down FastAPI HTTP server", Stage.SHUTTING_DOWN),
    milestone("SIGTERM received. signum=", Stage.SHUTTING_DOWN),
)
