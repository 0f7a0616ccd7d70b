"""When ranks wait, and that is no hang yet. It mirrors blame/excuses.py; the nodes work out the times."""

from nccl_exporter.blame.excuses import Excuse
from nccl_exporter.blame.kinds import SLOW_STATES
from rules.labels import JOB, any_of, current
from rules.model import Alert, Comment, Entry, Heading, Record
from rules.settings import IDLE_SECONDS, INPUT_WAIT_SECONDS, TIMEOUT_RATIO
from rules.templates import JOB_DASHBOARD

EXCUSED = "nccl_job:excused:seconds"
IN_DEBUGGER = f'{EXCUSED}{{reason="{Excuse.DEBUGGER}"}}'


def offered(excuse: Excuse) -> str:
    return f'nccl_excused_seconds{{reason="{excuse}"}}'


RULES: list[Entry] = [
    Heading("Waits that are no hang"),
    Comment("""
        A debugger excuses the whole job, also while its node is out of sight. A wait for input or a usual wait does so
        only for a time, and only while no rank holds the job up for a reason of its own.
    """),
    Record(
        EXCUSED,
        f"""
        max by ({JOB}, rank, node, reason, frame) (
          (
            {offered(Excuse.DEBUGGER)}
            or on ({JOB}) {IN_DEBUGGER} and on ({JOB}, node) nccl_node:unreachable_ranks:max
            or on ({JOB}) (
              (
                {offered(Excuse.INPUT)} and on ({JOB}) min by ({JOB}) (
                  {current("nccl_feed_wait_left_seconds")}
                ) > 0
                or on ({JOB}) {offered(Excuse.USUAL_WAIT)} and on ({JOB}) (
                  time() - nccl_job:stall_start_timestamp_seconds:min
                  < nccl_job:stall_timeout_seconds:min * {TIMEOUT_RATIO}
                )
              )
              unless on ({JOB}) (
                nccl_job:dispute:info
                or nccl_rank:candidate:info{{state!~"{any_of(SLOW_STATES)}"}}
                unless on ({JOB}, rank) nccl_excused_seconds
              )
            )
          )
          unless on ({JOB}, node) nccl_node:superseded:info
        )
        """,
    ),
]

WARNINGS: list[Entry] = [
    Alert(
        "NcclJobInDebugger",
        f"max by ({JOB}) ({IN_DEBUGGER}) > {IDLE_SECONDS} unless nccl_job:muted:info",
        severity="warning",
        summary="Job <job> is left in a debugger",
        description=f"""
        It has held its GPUs for {{{{ humanizeDuration $value }}}}.
        {{{{- range printf "topk(1, {EXCUSED}{{%s}})" $job | query }}}}
          {{{{- "" }}}} The prompt is on rank {{{{ .Labels.rank }}}}, on {{{{ .Labels.node }}}}.
        {{{{- end }}}}
        """,
        dashboard=JOB_DASHBOARD,
    ),
    Alert(
        "NcclJobAwaitingInput",
        f"""
        max by ({JOB}) (
          {EXCUSED}{{reason="{Excuse.INPUT}"}} > {INPUT_WAIT_SECONDS}
          unless on ({JOB}, rank, node) {offered(Excuse.USUAL_WAIT)}
        )
        unless nccl_job:muted:info
        """,
        severity="warning",
        summary="Job <job> has had no input for long",
        description=f"""
        It has waited for {{{{ humanizeDuration $value }}}}, which is over twice as long as ever before.
        {{{{- range printf "topk(1, {EXCUSED}{{%s}})" $job | query }}}}
          {{{{- "" }}}} Rank {{{{ .Labels.rank }}}} on {{{{ .Labels.node }}}} awaits input
          {{{{- with .Labels.frame }}}} at {{{{ . }}}}{{{{ end }}}}.
        {{{{- end }}}}
        """,
        dashboard=JOB_DASHBOARD,
    ),
]
