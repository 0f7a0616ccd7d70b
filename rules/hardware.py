"""A port or GPU that broke down on exactly one node as the stall began. It mirrors blame/hardware.py."""

from nccl_exporter.blame import Kind
from rules.alone import ranks_without
from rules.labels import JOB, SUSPECT, current
from rules.model import Comment, Entry, Heading, Record

_UNSEEN = 'nccl_sign_ranks{sign="hardware_unseen"}'
_WATCHING = f"nccl_sign_ranks unless on ({JOB}, node) {_UNSEEN}"

ACCUSED = {Kind.HARDWARE: "nccl_rank:gpu_fault:info"}

RULES: list[Entry] = [
    Heading("Hardware"),
    Comment("An exporter that restarts cannot know what came before. What it had said of this stall is kept."),
    Record(
        "nccl_node:breakdown:info",
        f"""
        group by ({JOB}, rank, node, device, what) (
          {current("nccl_breakdown_info")}
        )
        or nccl_node:breakdown:info and on ({JOB}) nccl_job:waiting_ranks:sum
        unless on ({JOB}, node) ({_WATCHING})
        """,
    ),
    Record(
        "nccl_node:hardware_seen:info",
        f"""
        group by ({JOB}, node) ({_WATCHING})
        or nccl_node:hardware_seen:info and on ({JOB}) nccl_job:waiting_ranks:sum
        """,
    ),
    Comment("Every rank waits, but for one whose failed GPU holds its host up. What the ranks show comes first."),
    Record(
        "nccl_node:candidate:info",
        f"""
        nccl_node:breakdown:info
        and on ({JOB}) count by ({JOB}) (group by ({JOB}, node) (nccl_node:breakdown:info)) == 1
        and on ({JOB}) (
          {ranks_without("waiting")} == 0
          or nccl_rank:computing:info and on ({JOB}, rank) nccl_node:breakdown:info
        )
        unless on ({JOB}) (
          nccl_job:mixed_worlds:info
          or nccl_job:dispute:info{{cause="mismatch"}} or nccl_rank:left_behind:info or nccl_rank:gpu_not_started:info
          or {_UNSEEN}
          unless on ({JOB}, node) (nccl_node:hardware_seen:info or nccl_node:breakdown:info)
        )
        """,
    ),
    Record(
        "nccl_rank:gpu_fault:info",
        f"""
        group by ({SUSPECT}) (label_replace(label_replace(label_replace(
          nccl_node:candidate:info{{rank!=""}},
          "state", "{Kind.HARDWARE.page_state}", "", ""), "basis", "probe", "", ""), "fault", "infrastructure", "", ""))
        """,
    ),
]
