"""The root cause among the failures that a job's nodes logged, and its ranks. It mirrors blame/failures.py.

Each node exports one cause, the ranks that it blames, and the time of its last error line.
"""

from nccl_exporter.blame import causes
from nccl_exporter.blame.causes import APART_SECONDS, CAUSES, OUTLAST_SECONDS, TEARDOWN_SECONDS, TOGETHER_SECONDS
from nccl_exporter.events.logs import Cause
from rules.clocks import corrected
from rules.labels import JOB, any_of
from rules.model import Comment, Entry, Heading, Record

TIMEOUTS, _NO_FAULT, _DOUBTFUL = map(any_of, (causes.TIMEOUTS, causes.NO_FAULT, causes.DOUBTFUL))
_NODE = f"{JOB}, instance"
_LATEST = "nccl_job:latest_failure:timestamp_seconds"
_CUTOFF = "nccl_job:failure_cutoff:timestamp_seconds"
_CURRENT = "nccl_node:current_failure:timestamp_seconds"
_DECISIVE = "nccl_node:decisive_failure:timestamp_seconds"
_FIRST = "nccl_job:first_failure:timestamp_seconds"
_POSSIBLE = "nccl_node:possible_root:timestamp_seconds"
_LAST_TIMEOUT = corrected("nccl_last_timeout_timestamp_seconds")
_BLAME = "nccl_node:root_suspect:info"

# Every node that knows a job exports nccl_job_paging_enabled.
_ONCE_ITS_NODE_HAS_LEFT = f"and on ({JOB}) nccl_job_paging_enabled unless on ({_NODE}) nccl_job_paging_enabled"
_NEXT_LINE = "\n        "
_EXPLAINED = {
    later: any_of(first for first, row in CAUSES.items() if row.explained_by == later)
    for later in dict.fromkeys(row.explained_by for row in CAUSES.values() if row.explained_by)
}
_EXPLANATIONS = _NEXT_LINE.join(
    f'or {_DECISIVE}{{cause=~"{any_of(later)}"}}{_NEXT_LINE}  and on ({JOB}) {_FIRST}{{cause=~"{first}"}}'
    for later, first in _EXPLAINED.items()
)
_BY_PRIORITY = f"{_NEXT_LINE}  or on ({JOB}) ".join(
    f'{_POSSIBLE}{{cause="{cause}"}}' for cause in CAUSES if cause is not Cause.NONE
)

_EVIDENCE: list[Entry] = [
    Heading("Which logged failures are evidence"),
    Comment("The node that failed first may die, or forget the job, before the others time out. Its word is kept."),
    Record(
        "nccl_node:failure:timestamp_seconds",
        f"""
        max by ({_NODE}, cause) {corrected("nccl_last_failure_timestamp_seconds")}
        or nccl_node:failure:timestamp_seconds
        {_ONCE_ITS_NODE_HAS_LEFT}
        """,
    ),
    Record(
        "nccl_node:failure_suspect:info",
        f"""
        group by ({_NODE}, cause, rank) (nccl_failure_suspect_info)
        or nccl_node:failure_suspect:info
        {_ONCE_ITS_NODE_HAS_LEFT}
        """,
    ),
    Record(_LATEST, f"topk by ({JOB}) (1, nccl_node:failure:timestamp_seconds)"),
    Comment("A job that is known from its logs alone shows progress only by its step. It moved after this time."),
    Record(
        "nccl_job:last_step:timestamp_seconds",
        f"""
        max by ({JOB}) (
          timestamp(nccl_training_step offset 30s) and nccl_training_step != nccl_training_step offset 30s
        )
        or nccl_job:last_step:timestamp_seconds and on ({JOB}) nccl_training_step
        """,
    ),
    Comment("""
        What came before this has no part in the latest failure: it is of an earlier attempt, was survived, or is too
        old. The attempt is that of the node which failed last, as the others may have started again while it waited.
        The offset and the kept value hold that attempt through the restart which follows the failure.
    """),
    Record(
        _CUTOFF,
        f"""
        max by ({JOB}) (
          label_replace(
            {corrected("nccl_job_start_timestamp_seconds")}
            <= on ({_NODE}) group_left () {_LATEST}
            or {corrected("nccl_job_start_timestamp_seconds offset 1m")}
            <= on ({_NODE}) group_left () {_LATEST}
            or on ({JOB}) nccl_job:start_timestamp_seconds:max <= on ({JOB}) {_LATEST},
            "by", "attempt", "", ""
          )
          or label_replace(
            (nccl_job:last_progress_timestamp_seconds:max <= on ({JOB}) {_LATEST}) - {OUTLAST_SECONDS},
            "by", "progress", "", ""
          )
          or label_replace(
            (nccl_job:last_step:timestamp_seconds <= on ({JOB}) {_LATEST}) - {OUTLAST_SECONDS},
            "by", "step", "", ""
          )
          or label_replace({_LATEST} - {APART_SECONDS}, "by", "age", "", "")
          or {_CUTOFF} <= on ({JOB}) {_LATEST}
        )
        """,
    ),
    Comment("A timeout is dated by its own line, and not by the teardown after it."),
    Record(
        _CURRENT,
        f"""
        max by ({_NODE}) {_LAST_TIMEOUT}
        + on ({_NODE}) group_right () 0 * nccl_node:failure:timestamp_seconds{{cause="collective_timeout"}}
        >= on ({JOB}) group_left () {_CUTOFF}
        or nccl_node:failure:timestamp_seconds >= on ({JOB}) group_left () {_CUTOFF}
        """,
    ),
]

_ROOT_CAUSE: list[Entry] = [
    Heading("The root cause"),
    Comment("What victims print too counts as a fault only on a node that blames a rank for it."),
    Record(
        _DECISIVE,
        f"""
        {_CURRENT}{{cause!~"{_DOUBTFUL}"}}
        or {_CURRENT} and on ({_NODE}) nccl_node:failure_suspect:info
        """,
    ),
    Record(_FIRST, f"bottomk by ({JOB}) (1, {_DECISIVE})"),
    Comment("""
        In order: what came with the first; what explains it; trouble from before a timeout or a termination; a fault
        that its own node puts before the timeouts that it logged; and with nothing decisive, the symptoms.
    """),
    Record(
        _POSSIBLE,
        f"""
        {_DECISIVE} <= on ({JOB}) group_left () {_FIRST} + {TOGETHER_SECONDS}
        {_EXPLANATIONS}
        or {_CURRENT} < on ({JOB}) group_left () (
          {_FIRST}{{cause=~"{TIMEOUTS}"}} - {TOGETHER_SECONDS}
          or {_FIRST}{{cause="terminated"}} - {TEARDOWN_SECONDS}
        )
        or {_CURRENT}{{cause!~"{_NO_FAULT}"}}
          and on ({JOB}) {_FIRST}{{cause=~"{TIMEOUTS}"}}
          and on ({_NODE}) {_LAST_TIMEOUT}
          >= on ({JOB}) group_left () {_CUTOFF}
        or on ({JOB}) {_CURRENT}
        """,
    ),
    Comment("The first line that applies to a job wins. The last is for a cause that a newer exporter reports."),
    Record(
        "nccl_job:root_cause:timestamp_seconds",
        f"""
        min by ({JOB}, cause) (
          {_BY_PRIORITY}
          or on ({JOB}) bottomk by ({JOB}) (1, {_POSSIBLE})
        )
        """,
    ),
]

_RANKS: list[Entry] = [
    Record(
        _BLAME,
        f"""
        nccl_node:failure_suspect:info
        and on ({_NODE}, cause) {_CURRENT}
        and on ({JOB}, cause) nccl_job:root_cause:timestamp_seconds
        """,
    ),
    Comment("""
        Each node blames from its own logs, so a rank is named only if every node that names any agrees. Ranks that ran
        out of GPU memory are all named, up to half of the job. Nobody is, if a node had the same fault as early and
        names nobody: the others may only be reacting to it.
    """),
    Record(
        "nccl_rank:root_suspect:info",
        f"""
        group by ({JOB}, cause, rank) (
          count without (instance) ({_BLAME})
          == ignoring (rank) group_left () count without (instance) (group without (rank) ({_BLAME}))
          or {_BLAME}{{cause="cuda_oom"}} and on ({JOB})
          2 * count by ({JOB}) (group without (instance) ({_BLAME})) <= nccl_job:world_size:max
        )
        unless on ({JOB}, cause) (
          ({_CURRENT}{{cause!~"{TIMEOUTS}"}} unless on ({_NODE}) {_BLAME})
          <= on ({JOB}, cause) group_left ()
          min without (instance) ({_CURRENT} and on ({_NODE}) {_BLAME}) + {TOGETHER_SECONDS}
        )
        """,
    ),
]

RULES = [*_EVIDENCE, *_ROOT_CAUSE, *_RANKS]
