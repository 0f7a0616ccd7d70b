"""The phases of a job, and the claims that lead to them. rules/ and grafana/ import these."""

from enum import StrEnum


class Phase(StrEnum):
    TRAINING = "training"
    STARTING = "starting"
    CHECKPOINTING = "checkpointing"
    WAITING = "waiting"
    PAUSED = "paused"
    STALLED = "stalled"
    RESTARTING = "restarting"
    REDONE = "redone"
    UNKNOWN = "unknown"


class Claim(StrEnum):
    # Each of these three takes in the next, and the last takes in every cause.
    PRESENT = "present"  # the job held GPUs here
    SEEN = "seen"  # and it is known whether it trained
    LOST = "lost"  # and it did not
    # Causes.
    DEBUGGING = "debugging"
    STALLED = "stalled"
    CONFIRMED = "confirmed"  # The rules make this one of the last two.
    STARTING = "starting"
    CHECKPOINTING = "checkpointing"
    RESTARTING = "restarting"
    WAITING = "waiting"
    PAUSED = "paused"
    HUNG = "hung"  # ranks waited very long, or to their death, for a rank that is not here
    # Each of these two is half of a stall.
    HALTED = "halted"  # a rank stood still, and none here waited for it
    HELD = "held"  # ranks waited


# Lost seconds go to these in turn, until none are left.
CAUSES = {
    Claim.DEBUGGING: Phase.PAUSED,
    Claim.STALLED: Phase.STALLED,
    Claim.CONFIRMED: Phase.STALLED,
    Claim.STARTING: Phase.STARTING,
    Claim.CHECKPOINTING: Phase.CHECKPOINTING,
    Claim.RESTARTING: Phase.RESTARTING,
    Claim.WAITING: Phase.WAITING,
    Claim.PAUSED: Phase.PAUSED,
    Claim.HUNG: Phase.STALLED,
}


class Happening(StrEnum):
    SAVE = "save"
    FAILURE = "failure"  # an attempt that had trained ended before its program did
    # The rules add these.
    RANK_SAVE = "rank_save"  # a save, counted once for each rank
    FAILURE_WITHOUT_STEPS = "failure_without_steps"  # that can be compared, so what it lost is not known


# What the rules record. Each sample is what was added since the one before, so `sum_over_time` gives a period's total.
GPU_SECONDS = "nccl_job:gpu_seconds:added"
HAPPENINGS = "nccl_job:events:added"
HEARTBEAT = "nccl_goodput:evaluated_timestamp_seconds:max"
