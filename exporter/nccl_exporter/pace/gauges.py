"""The ways of measuring a rank's own time. Which can be believed depends on where the job computes."""

from collections.abc import Callable
from typing import NamedTuple

from nccl_exporter.events.pace import Activity, OwnTime, Period, Spot
from nccl_exporter.pace.trend import share_of

NOT_OWN = (Activity.COMMUNICATION, Activity.CALL, Activity.FEEDING)
# Durations are exact, but those of a few steps say less than that suggests.
_WORTH_OF_A_TIMED_STEP = 100


class Reading(NamedTuple):
    share: float
    samples: float


class Gauge(NamedTuple):
    read: Callable[[Period[Spot]], Reading | None]
    by_step: Callable[[Period[Spot]], tuple[OwnTime, ...]]
    # A GPU's host may have time to spare, so that only a growth that matches the job's shows that it matters.
    needs_growth: bool = False
    # A watchdog's rounds can fall into step with the job and skew the reading, so the profile must agree.
    needs_place: bool = False


def _on_host(period: Period[Spot]) -> Reading | None:
    return Reading(1 - share_of(period, NOT_OWN), period.samples) if period.samples else None


def _by_recorder(period: Period[Spot]) -> Reading | None:
    feeding = share_of(period, [Activity.FEEDING])
    if period.gpu_wait is not None:
        return Reading(1 - period.gpu_wait / period.step - feeding, _WORTH_OF_A_TIMED_STEP * len(period.gpu_waits))
    return None if period.recorded_share is None else Reading(1 - period.recorded_share - feeding, period.seconds)


def _gpu_steps(period: Period[Spot]) -> tuple[OwnTime, ...]:
    return tuple(OwnTime(step, period.step - wait, period.step - wait) for step, wait in period.gpu_waits)


CPU = Gauge(_on_host, lambda period: period.own_times)
HOST_OF_GPU = CPU._replace(needs_growth=True)
TIMED_GPU = Gauge(_by_recorder, _gpu_steps)
# Without timing: the time in which nothing is queued, so that the rank surely waits for nobody.
IDLE_GPU = Gauge(_by_recorder, lambda period: (), needs_place=True)


def gauges_for(*, on_gpu: bool, timed: bool) -> tuple[Gauge, ...]:
    """The best first."""
    if not on_gpu:
        return (CPU,)
    return (TIMED_GPU, HOST_OF_GPU) if timed else (HOST_OF_GPU, IDLE_GPU)
