"""What a scheduler is asked, and what it answers."""

from collections.abc import Awaitable, Callable, Collection
from typing import NamedTuple, Protocol

from nccl_exporter.inspection.whole_job import WholeJob
from nccl_exporter.responder.records import Action, Incident
from nccl_exporter.sources.remote.targets import Target

OPT_IN = "nccl-exporter/actions"


class Refused(Exception):
    """The message is the reason that is stored."""


class SchedulerError(Exception):
    pass


class Case(NamedTuple):
    incident: Incident
    job: WholeJob
    targets: tuple[Target, ...]  # where its evidence came from
    started: float  # its oldest rank's start, by our own clock
    broken_node: str
    breakdown: str  # in words


class Step(NamedTuple):
    target: str
    take: Callable[[], Awaitable[str]]  # gives a remark, which may be empty
    once: str = ""  # names what is acted on, where even another incident may not try it again
    awaits_restart: bool = False  # it is done only once the job runs again


class Scheduler(Protocol):
    async def plan(self, action: Action, case: Case) -> list[Step]:
        """Changes nothing. Raises Refused or SchedulerError."""


def require_no_opt_out(own_word: str | None) -> None:
    """A word that is misspelt may have been meant as a no."""
    if own_word not in (None, "enabled"):
        raise Refused(f"the job has opted out, since {OPT_IN} is set and is not `enabled`")


def require_opt_in(own_word: str | None, namespace: str, namespaces: Collection[str], how: str) -> None:
    """The job's own word wins over its namespace's."""
    require_no_opt_out(own_word)
    if own_word is None and namespace not in namespaces:
        raise Refused(f"the job has not opted in: {how}")
