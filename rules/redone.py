"""Steps that a restart lost. No node can tell, as the next attempt may run elsewhere, so the rules remember them."""

from nccl_exporter.goodput.phases import HAPPENINGS, Happening
from rules.clocks import corrected
from rules.labels import JOB
from rules.model import Comment, Entry, Heading, Record

GPU_SECONDS, HIGHEST = "nccl_job:redone_gpu_seconds:added", "nccl_job:highest_step:max"
_REACHED, _MOVED = "nccl_job:reached_step:max", "nccl_job:stepped_timestamp_seconds:max"
_BEGAN, _LOGGER = "nccl_job:attempt_timestamp_seconds:max", "nccl_node:stepped_timestamp_seconds:max"
_FROM = "nccl_job:counted_step:max"
_REMEMBERED_SECONDS = 86400  # for a job that waits in a queue


def _before(series: str) -> str:
    """As the last turn left it, even if Prometheus has been down for a while."""
    return f"max by ({JOB}) (last_over_time({series}[30m] offset 1ms))"


def _logged(metric: str) -> str:
    return f"max by ({JOB}) ({metric} and on ({JOB}, node) {_LOGGER})"


def _kept(series: str) -> str:
    return f"{_before(series)} and {_before(_MOVED)} > time() - {_REMEMBERED_SECONDS}"


# The job has a checkpoint, since a second save shows that the first one ended, and yet it begins near step 0. It may
# number its steps anew, be another run, or have failed to resume.
COUNTS_ANEW = f"""(
              {_logged("nccl_attempt_resumed_step")} < {_before(HIGHEST)} / 10
              and {_BEGAN} > {_before(_MOVED)}
              and sum by ({JOB}) (sum_over_time({HAPPENINGS}{{event="{Happening.SAVE}"}}[1d])) >= 2
            )"""


def rules(gpus: str) -> list[Entry]:
    reached = _logged("nccl_attempt_reached_step")
    return [
        Heading("Steps done twice"),
        Record(_BEGAN, f"max by ({JOB}) {corrected('nccl_attempt_start_timestamp_seconds')}"),
        Comment("The nodes that log the steps of the latest attempt."),
        Record(
            _LOGGER,
            f"""
            max by ({JOB}, node) {corrected("nccl_attempt_last_progress_timestamp_seconds")}
            > on ({JOB}) group_left () {_BEGAN}
            > on ({JOB}) group_left () ({_before(_MOVED)} - 60 or {_BEGAN})
            """,
        ),
        Comment("A new attempt counts from where it resumed."),
        Record(
            _FROM,
            f"""
            {_logged("nccl_attempt_resumed_step")} and {_BEGAN} > {_before(_MOVED)}
            or {_before(_REACHED)} and {reached}
            """,
        ),
        Record(
            GPU_SECONDS,
            f"""
            round(
              (({reached} < {_before(HIGHEST)} or {_before(HIGHEST)}) - {_FROM})
              * {_logged("nccl_attempt_step_seconds")}
              * {gpus}
            ) > 0
            unless {COUNTS_ANEW}
            """,
        ),
        Comment(
            "A run that finished has lost nothing. What a job with a checkpoint that begins near 0 lost is not known."
        ),
        Record(
            HIGHEST,
            f"""
            {_logged("nccl_attempt_finished_info")} * 0
            or {COUNTS_ANEW} * 0
            or {reached} == 0
            or {reached} > {_before(HIGHEST)}
            or {_kept(HIGHEST)}
            or {reached}
            """,
        ),
        Record(_REACHED, f"\n{_FROM} > {reached}\nor {reached}\nor {_kept(_REACHED)}"),
        Record(_MOVED, f"\nmax by ({JOB}) ({_LOGGER})\nor {_kept(_MOVED)}"),
    ]
