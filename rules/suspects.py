"""Who is named. Each kind of hang gives candidates, and a candidate that lasts becomes a suspect."""

from nccl_exporter.blame import Kind
from rules import alone, calls, excuses, halted, hardware
from rules.labels import JOB
from rules.model import Comment, Entry, Heading, Record
from rules.settings import CONFIRM_SECONDS

# For each kind that the rules know, the ranks that it accuses.
ACCUSED = halted.ACCUSED | calls.ACCUSED | alone.ACCUSED | hardware.ACCUSED
_IN_ORDER = [ACCUSED[kind] for kind in Kind if kind in ACCUSED]
# Calls that differ decide, even where they name nobody.
_AFTER_CALLS = _IN_ORDER.index(ACCUSED[Kind.MISMATCH]) + 1
_FIRST_KINDS = f"\n        or on ({JOB}) ".join(_IN_ORDER[:_AFTER_CALLS])
_LATER_KINDS = f"\n            or on ({JOB}) ".join(_IN_ORDER[_AFTER_CALLS:])
_NEWER_THAN_SOME_VIEW = f"\n          >= on ({JOB}) group_left () nccl_job:oldest_view:timestamp_seconds"

RULES: list[Entry] = [
    Heading("The verdict"),
    Comment("In the order of blame/kinds.py. The first kind that applies to a job decides."),
    Record(
        "nccl_rank:accused:info",
        f"""
        {_FIRST_KINDS}
        or on ({JOB}) (
          (
            {_LATER_KINDS}
          )
          unless on ({JOB}) nccl_job:dispute:info{{cause="mismatch"}}
        )
        """,
    ),
    Comment("Most of a job is never named, and nor is anybody where two jobs share the name."),
    Record(
        "nccl_rank:candidate:info",
        f"""
        nccl_rank:accused:info
        unless on ({JOB}) (
          count by ({JOB}) (nccl_rank:accused:info) > clamp_min(nccl_job:world_size:max / 2, 1)
          or nccl_job:mixed_worlds:info
        )
        """,
    ),
    *excuses.RULES,
    Comment('A clock keeps its own earlier value while the condition holds, like a "for" that is a setting.'),
    Record(
        "nccl_rank:candidate:since_seconds",
        f"""
        nccl_rank:candidate:since_seconds and on ({JOB}, rank, node) nccl_rank:candidate:info
        or group by ({JOB}, rank, node) (nccl_rank:candidate:info) * time()
        """,
    ),
    Record(
        "nccl_node:candidate:since_seconds",
        f"""
        nccl_node:candidate:since_seconds and on ({JOB}, node) nccl_node:candidate:info
        or group by ({JOB}, node) (nccl_node:candidate:info) * time()
        """,
    ),
    Record(
        "nccl_node:evidence_timestamp_seconds:max",
        f"""
        max by ({JOB}, node) (
          timestamp(nccl_halted_info) or timestamp(nccl_stall_suspect_info)
          or timestamp(nccl_sign_info) or timestamp(nccl_sign_ranks{{sign="waiting"}})
        )
        """,
    ),
    Comment("Samples that come by remote write can be late. A series that has stopped is waited for only so long."),
    Record(
        "nccl_job:oldest_view:timestamp_seconds",
        f"min by ({JOB}) (timestamp(nccl_job_live_ranks) > time() - 60)",
    ),
    Comment("""
        Nodes are scraped at different moments, so an old view of one can make a rank look late: it is named only after
        every node in sight has been scraped again.
    """),
    Record(
        "nccl_rank:suspect:info",
        f"""
        nccl_rank:candidate:info
        and on ({JOB}, rank, node) (
          (nccl_rank:candidate:since_seconds <= time() - {CONFIRM_SECONDS})
          < on ({JOB}, node) group_left () nccl_node:evidence_timestamp_seconds:max
          unless on ({JOB}, rank, node) nccl_rank:candidate:since_seconds{_NEWER_THAN_SOME_VIEW}
        )
        unless on ({JOB}) {excuses.EXCUSED}
        """,
    ),
    Record(
        "nccl_node:suspect:info",
        f"""
        group by ({JOB}, node, device, what) (nccl_node:candidate:info)
        and on ({JOB}, node) (
          (nccl_node:candidate:since_seconds <= time() - {CONFIRM_SECONDS})
          < nccl_node:evidence_timestamp_seconds:max
          unless nccl_node:candidate:since_seconds{_NEWER_THAN_SOME_VIEW}
        )
        """,
    ),
]
