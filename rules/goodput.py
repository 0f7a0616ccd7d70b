"""Joins the nodes' claims into phases, and records the GPU time that each has gained. See `nccl_exporter.goodput`."""

from collections.abc import Iterator

from nccl_exporter.goodput.phases import CAUSES, GPU_SECONDS, HAPPENINGS, HEARTBEAT, Claim, Happening, Phase
from rules import redone
from rules.labels import JOB, any_of
from rules.model import Comment, Entry, Heading, Record

SLOT = f"{JOB}, slot"
# Longer than a node exports a slot, and over before its label is used again.
_KEPT = "30m"
_RISEN, _CLAIMS = "nccl_job:claimed_seconds:risen", "nccl_job:claimed_seconds:max"
_LOST, _SECONDS = "nccl_job:lost_seconds:max", "nccl_job:slot_seconds:sum"
_CHANGE, _EVENTS = "nccl_job:slot_gpu_seconds:added", "nccl_job:slot_events:added"
_SEEN_RANKS, _GPUS = "nccl_job:claimed_ranks:sum", "nccl_job:gpus:min"
_LEFT_OUT = "nccl_node:out_of_step:info"


def _just_now(series: str) -> str:
    """After a restart of Prometheus, a plain selector would find the last sample from before, and add it again."""
    return f"last_over_time({series}[1ms])"


def _events(happening: Happening) -> str:
    return _just_now(f'{_EVENTS}{{event="{happening}"}}')


def _claims(*claims: Claim) -> str:
    return f'{_CLAIMS}{{claim=~"{any_of(claims)}"}}'


def _largest(*claims: Claim) -> str:
    return f"max by ({SLOT}) ({_claims(*claims)})"


def _less(amount: str, other: str) -> str:
    """Where `other` is absent it counts as 0."""
    return f"{amount}\n  - {other}\nor {amount}"


def _shares() -> Iterator[Entry]:
    so_far = []
    for claim, phase in CAUSES.items():
        so_far.append(claim)
        excess = f"clamp_min(\n  sum by ({SLOT}) ({_claims(*so_far)})\n  - {_LOST}, 0\n)"
        share = f"\n{_largest(claim)} - {excess} > 0"
        yield Record(_SECONDS, share, {"claim": claim.value, "phase": phase.value})


_WANTED = f"sum by ({SLOT}, phase) ({_just_now(_SECONDS)}) * on ({JOB}) group_left () {_GPUS}"
_COUNTED = f"sum_over_time({_CHANGE}[{_KEPT}])"
_SEEN_EVENTS = f"max by ({SLOT}, event) (nccl_job_claimed_events unless on ({JOB}, instance) {_LEFT_OUT})"

RULES: list[Entry] = [
    Record(HEARTBEAT, "group by (cluster) (nccl_exporter_build_info) * time()"),
    Heading("What the nodes claim"),
    Comment("A node whose clock is far off claims the same seconds in other slots. It counts only if all are so."),
    Record(
        _LEFT_OUT,
        f"""
        nccl_job_claimed_ranks and on (cluster, instance) abs(nccl_node:clock_offset:seconds) > 60
        and on ({JOB}) (nccl_job_claimed_ranks unless on (cluster, instance) abs(nccl_node:clock_offset:seconds) > 60)
        """,
    ),
    Record(
        _RISEN,
        f"""
        max by ({SLOT}, claim) (nccl_job_claimed_seconds unless on ({JOB}, instance) {_LEFT_OUT})
        > (max_over_time({_RISEN}[{_KEPT}]) or max by ({SLOT}, claim) (nccl_job_claimed_seconds) * 0)
        """,
    ),
    Comment("Only the slots with news are worked out again."),
    Record(_CLAIMS, f"max_over_time({_RISEN}[{_KEPT}]) and on ({SLOT}) {_RISEN}"),
    Comment("Ranks wait on one node while a rank stands still on another."),
    Record(
        _CLAIMS,
        f"""
        (
          min by ({SLOT}) ({_claims(Claim.HALTED, Claim.HELD)})
          - ({_largest(Claim.STALLED)} or {_largest(Claim.HALTED)} * 0)
        ) > 0
        and {_largest(Claim.HALTED)}
        and {_largest(Claim.HELD)}
        """,
        {"claim": Claim.CONFIRMED.value},
    ),
    Heading("Phases"),
    Record(_LOST, _largest(Claim.LOST, *CAUSES)),
    Comment("Each cause gets what those before it have left of the lost seconds."),
    *_shares(),
    Record(
        _SECONDS,
        "\n" + _less(_largest(Claim.SEEN, Claim.LOST, *CAUSES), _LOST),
        {"phase": Phase.TRAINING.value},
    ),
    Record(
        _SECONDS,
        "\n"
        + _less(
            _largest(Claim.PRESENT, Claim.SEEN, Claim.LOST, *CAUSES),
            f"sum by ({SLOT}) ({_just_now(_SECONDS)})",
        ),
        {"phase": Phase.UNKNOWN.value},
    ),
    Heading("GPU time"),
    Comment("One GPU to a rank. A job can claim any size, so only ranks that some node has lately seen count."),
    Record(
        _SEEN_RANKS,
        f"""
        sum by ({JOB}) (max by ({JOB}, node) (last_over_time(nccl_job_claimed_ranks[15m])))
        """,
    ),
    Record(_GPUS, f"nccl_job:world_size:max < {_SEEN_RANKS} or {_SEEN_RANKS}"),
    Comment("It is negative where seconds have turned out to belong to another phase."),
    Record(
        _CHANGE,
        f"""
        (
          {_WANTED}
            - {_COUNTED}
          or {_WANTED}
          or -{_COUNTED} and on ({SLOT}) {_just_now(_SECONDS)} and on ({JOB}) {_GPUS}
        ) != 0
        """,
    ),
    *redone.rules(_GPUS),
    Heading("What the dashboards and `nccl-exporter goodput` read"),
    Record(
        GPU_SECONDS,
        f"""
        sum by ({JOB}, phase) (
          {_just_now(_CHANGE)}
          or label_replace({_just_now(redone.GPU_SECONDS)}, "phase", "{Phase.REDONE}", "", "")
          or label_replace(-{_just_now(redone.GPU_SECONDS)}, "phase", "{Phase.TRAINING}", "", "")
        )
        """,
    ),
    Record(
        _EVENTS,
        f"""
        (
          {_SEEN_EVENTS}
            - sum_over_time({_EVENTS}[{_KEPT}])
          or {_SEEN_EVENTS}
        ) > 0
        """,
    ),
    Record(
        HAPPENINGS,
        f"""
        sum by ({JOB}, event) (
          {_just_now(_EVENTS)}
          or label_replace(
            {_events(Happening.SAVE)} * on ({JOB}) group_left () {_GPUS},
            "event", "{Happening.RANK_SAVE}", "", ""
          )
          or label_replace(
            {_events(Happening.FAILURE)} unless on ({JOB}) {redone.HIGHEST} > 0
            or group by ({JOB}) {redone.COUNTS_ANEW},
            "event", "{Happening.FAILURE_WITHOUT_STEPS}", "", ""
          )
        )
        """,
    ),
]
