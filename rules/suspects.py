"""Who is named. Each kind of hang gives candidates, and a candidate that lasts becomes a suspect."""

from rules.labels import JOB
from rules.model import Comment, Entry, Heading, Record
from rules.settings import CONFIRM_SECONDS

RULES: list[Entry] = [
    Heading("Who they wait for"),
    Record(
        "nccl_node:exit_timestamp_seconds:min",
        f"""
        min by ({JOB}, node) (
          nccl_rank_exit_timestamp_seconds
          > on ({JOB}) group_left () nccl_job:start_timestamp_seconds:max
        )
        """,
    ),
    Record("nccl_job:exit_timestamp_seconds:min", "min without (node) (nccl_node:exit_timestamp_seconds:min)"),
    Comment("""
        Later exits are consequences. The order is in doubt while a rank is unseen, or when two nodes had exits within
        2 s. Then only an exit that no peer's death causes counts: a clean one, or SIGKILL.
    """),
    Record(
        "nccl_rank:first_exit:info",
        f"""
        group by ({JOB}, rank, node) (
          nccl_rank_exit_timestamp_seconds
          == on ({JOB}) group_left () nccl_job:exit_timestamp_seconds:min
        )
        unless on ({JOB}, rank) (
          nccl_rank_exit_timestamp_seconds
          and on ({JOB}) (
            nccl_job:unseen_ranks:sum > 0
            or nccl_node:unreachable_ranks:max
            or count without (node) (
              nccl_node:exit_timestamp_seconds:min - 2
              < ignoring (node) group_left () nccl_job:exit_timestamp_seconds:min
            ) > 1
          )
          unless on ({JOB}, rank) (nccl_rank_exit_code == 0 or nccl_rank_exit_code == -9)
        )
        """,
    ),
    Comment("""
        Halted, and behind an awaited collective or awaited as a peer. A passive rank has no numbers to compare.
        One of a batch's several peers may have done its part, so it counts only when every other rank waits.
    """),
    Record(
        "nccl_rank:awaited:info",
        f"""
        group by ({JOB}, rank, node, state, basis, fault, frame) (
          (
            nccl_halted_info{{state!="exited"}}
            or nccl_halted_info and on ({JOB}, rank, node) nccl_rank:first_exit:info
          )
          and on ({JOB}, rank, node) (
            nccl_halted_seqnum < on ({JOB}, group) group_left ()
            max by ({JOB}, group) (
              nccl_awaited_seqnum unless on ({JOB}, node) nccl_node:superseded:info
            )
            or nccl_halted_info and on ({JOB}, rank) (
              nccl_awaited_peer unless on ({JOB}, node) nccl_node:superseded:info
            )
            or nccl_halted_info and on ({JOB}, rank) (
              nccl_awaited_batch_peer unless on ({JOB}, node) nccl_node:superseded:info
            ) and on ({JOB}) (
              nccl_job:world_size:max - ignoring (state) nccl_job:ranks:sum{{state="waiting"}} == 1
            )
            or nccl_halted_info{{basis="passive"}} and on ({JOB}) nccl_job:waiting_ranks:sum
          )
        )
        unless on ({JOB}, node) nccl_node:superseded:info
        """,
    ),
    Comment("A mismatch is found by the exporter, which sees the operations. It yields to a halted rank."),
    Record(
        "nccl_rank:candidate:info",
        f"""
        nccl_rank:awaited:info
        or on ({JOB}) (
          label_replace(label_replace(label_replace(
            group by ({JOB}, rank, node) (nccl_stall_suspect_info{{cause="mismatch"}}),
            "state", "mismatch", "", ""), "basis", "probe", "", ""), "fault", "job", "", "")
          unless on ({JOB}, node) nccl_node:superseded:info
        )
        """,
    ),
    Heading('Clocks. Each keeps its own earlier value while the condition holds, like a "for" that is a setting.'),
    Record(
        "nccl_rank:candidate:since_seconds",
        f"""
        nccl_rank:candidate:since_seconds and on ({JOB}, rank, node) nccl_rank:candidate:info
        or group by ({JOB}, rank, node) (nccl_rank:candidate:info) * time()
        """,
    ),
    Comment("""
        The verdict. Nodes are scraped at different moments, so an old view of one can make a rank look late: it is
        named only after its node has been scraped again.
    """),
    Record(
        "nccl_rank:suspect:info",
        f"""
        nccl_rank:candidate:info
        and on ({JOB}, rank, node) (
          nccl_rank:candidate:since_seconds <= time() - {CONFIRM_SECONDS}
          and nccl_rank:candidate:since_seconds < max by ({JOB}, rank, node) (
            timestamp(nccl_halted_info) or timestamp(nccl_stall_suspect_info{{cause="mismatch"}})
          )
        )
        """,
    ),
]
