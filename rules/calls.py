"""Ranks that made different calls, or call two groups in different orders. It mirrors blame/calls.py."""

from nccl_exporter.blame import Kind
from rules.labels import JOB, SUSPECT, current
from rules.model import Comment, Entry, Heading, Record

_CALLS = "nccl_waiting_call_group_size"
_SIZED, _UNSIZED = current(f'{_CALLS}{{shape!=""}}'), current(f'{_CALLS}{{shape=""}}')
_COLLECTIVE = f"{JOB}, collective"
_CALL = f"{_COLLECTIVE}, op, shape"

ACCUSED = {Kind.MISMATCH: "nccl_rank:odd_call:info"}

RULES: list[Entry] = [
    Heading("Calls that differ"),
    Comment("A call whose size is not known takes no side against the same operation with a size."),
    Record(
        "nccl_call:made:info",
        f"""
        (
          group by ({_CALL}) (
            {_SIZED}
          )
          or ignoring (shape) group by ({_CALL}) (
            {_UNSIZED}
          )
        )
        unless on ({JOB}) nccl_job:mixed_worlds:info
        """,
    ),
    Record(
        "nccl_collective:split:info", f"group by ({_COLLECTIVE}) (count by ({_COLLECTIVE}) (nccl_call:made:info) > 1)"
    ),
    Comment("Ranks come to two collectives in both orders. A longer cycle is found only within one node."),
    Record(
        "nccl_job:cycle:info",
        f"""
        group by ({JOB}, one, other) (
          abs(avg by ({JOB}, one, other) (
            {current("nccl_waiting_call_order")}
          )) < 1
        )
        """,
    ),
    Comment("There is a series for each rank and call, so each is read only once."),
    Record(
        "nccl_rank:disputed_call:group_size",
        f"""
        max by ({_CALL}, rank, node, frame) (
          (
            {_CALLS}{{place!="first"}} and on ({_COLLECTIVE}) nccl_collective:split:info
            or {_CALLS}{{place="first"}} and on ({_COLLECTIVE}) (
              nccl_collective:split:info
              or on ({JOB}) (
                label_replace(nccl_job:cycle:info, "collective", "$1", "one", "(.*)")
                or label_replace(nccl_job:cycle:info, "collective", "$1", "other", "(.*)")
              )
            )
          )
          unless on ({JOB}, node) nccl_node:superseded:info
        )
        and on ({_CALL}) nccl_call:made:info
        """,
    ),
    Record("nccl_call:ranks:count", f"count by ({_CALL}) (nccl_rank:disputed_call:group_size)"),
    Comment("More than half of the whole group, and at least twice as many as the rest."),
    Record(
        "nccl_call:majority:info",
        f"""
        group by ({_CALL}) (
          2 * nccl_call:ranks:count > max by ({_CALL}) (nccl_rank:disputed_call:group_size)
          and 3 * nccl_call:ranks:count
          >= ignoring (op, shape) group_left () 2 * sum without (op, shape) (nccl_call:ranks:count)
        )
        """,
    ),
    Record(
        "nccl_rank:odd_call:info",
        f"""
        group by ({SUSPECT}) (label_replace(label_replace(label_replace(
          topk by ({JOB}, rank) (1,
            nccl_rank:disputed_call:group_size and on ({_COLLECTIVE}) nccl_call:majority:info
            unless on ({_CALL}) nccl_call:majority:info
          ),
          "state", "{Kind.MISMATCH.page_state}", "", ""), "basis", "probe", "", ""),
          "fault", "{Kind.MISMATCH.row.fault}", "", ""))
        """,
    ),
    Record(
        "nccl_job:dispute:info",
        f"""
        group by ({JOB}, cause) (
          label_replace(nccl_collective:split:info, "cause", "mismatch", "", "")
          or on ({JOB}) label_replace(nccl_job:cycle:info, "cause", "cycle", "", "")
          or on ({JOB}) (
            {current('nccl_stall_cause_info{cause=~"mismatch|cycle"}')}
          )
        )
        unless on ({JOB}) nccl_job:mixed_worlds:info
        """,
    ),
]
