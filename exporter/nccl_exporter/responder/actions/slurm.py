"""Requeues or cancels a Slurm job, and drains a node."""

import asyncio
import re
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple, TypeVar

from nccl_exporter.responder.actions.plan import OPT_IN, Case, Refused, SchedulerError, Step, require_opt_in
from nccl_exporter.responder.actions.slurm_logs import move_next_logs
from nccl_exporter.responder.records import Action
from nccl_exporter.sources.inputs import InputError
from nccl_exporter.sources.remote.targets import expand_hosts
from nccl_exporter.sources.slurm.squeue import SqueueError, run_slurm, slurm_table

ACTIONS = (Action.DRAIN, Action.REQUEUE, Action.CANCEL)
_OWN_WORD = re.compile(rf"(?<![\w/-]){OPT_IN}(=enabled\b)?", re.IGNORECASE)
_CLOCKS_MAY_DIFFER = 10.0
_LOOKS_FOR_THE_END, _LOOK_EVERY = 60, 2.0
# A controller that hangs must not use up the threads that record incidents.
_THREADS = ThreadPoolExecutor(8, "slurm")
_T = TypeVar("_T")


class _Row(NamedTuple):
    """Of squeue, whose columns have these names."""

    JobID: str
    HetJobID: str
    ArrayJobID: str
    ArrayTaskID: str
    State: str
    StartTime: str
    BatchFlag: str
    Requeue: str
    NodeList: str

    @property
    def name(self) -> str:
        """The last task of an array has the array's own number, which to scontrol and scancel means every task."""
        return f"{self.ArrayJobID}_{self.ArrayTaskID}" if self.ArrayTaskID.isdecimal() else self.JobID


class Slurm:
    def __init__(self, accounts: Collection[str], requeue_delay: float) -> None:
        self._accounts, self._requeue_delay = accounts, requeue_delay

    async def plan(self, action: Action, case: Case) -> list[Step]:
        try:
            return [await _in_own_thread(self._plan, action, case)]
        except (SqueueError, InputError) as error:
            raise SchedulerError(str(error)) from None

    def _plan(self, action: Action, case: Case) -> Step:
        on_node = case.broken_node if action is Action.DRAIN else None
        ranks = (rank for rank in case.job.ranks.values() if on_node in (None, rank.node))
        number = next((each.slurm_job for rank in ranks if (each := rank.allocation)), "")
        if not re.fullmatch(r"[0-9]{1,19}", number):
            raise Refused("it is not known to be a Slurm job")
        job, *components = _rows(number)
        if job.State != "RUNNING":
            raise Refused(f"Slurm job {job.name} is {job.State}")
        if not job.StartTime.isdecimal() or int(job.StartTime) > case.started + _CLOCKS_MAY_DIFFER:
            raise Refused(f"Slurm job {job.name} started after its ranks did: it was requeued, or a clock is wrong")
        names = {name for row in (job, *components) for name in expand_hosts(row.NodeList)}
        nodes = _nodes_named(names)
        if action is Action.DRAIN:
            return _drain(_the_node(case.broken_node, nodes), case)
        if unlisted := names - {name for name, _, _ in nodes}:
            raise Refused(f"sinfo does not list node {min(unlisted)} of its allocation")
        holders = {rank.node for rank in case.job.ranks.values()}
        hosts = set(map(_host, holders))
        if spare := [name for name, host, _ in nodes if name not in holders and _host(host) not in hosts]:
            raise Refused(f"node {spare[0]} of its allocation holds none of its ranks, and may be running other work")
        return self._stop(action, job, case)

    def _stop(self, action: Action, job: _Row, case: Case) -> Step:
        # A comment is free text, so it is asked for alone, and of this one job.
        comment = run_slurm("squeue", "--noheader", "--local", f"--jobs={job.name}", "--Format=Comment:0")
        words = set(_OWN_WORD.findall(comment))
        own_word = None if not words else "enabled" if all(words) else ""
        require_opt_in(own_word, case.job.key.namespace, self._accounts, f"its comment lacks {OPT_IN}=enabled")
        target, once = f"job {job.name}", f"Slurm job {job.JobID} as started at {job.StartTime}"
        if action is Action.CANCEL:
            return Step(target, partial(_run, "scancel", job.name), once)
        if job.BatchFlag == "0" or job.Requeue != "1":
            raise Refused(f"Slurm cannot requeue job {job.name}: it is interactive, or has --no-requeue")
        open_mode = next((each.open_mode for rank in case.job.ranks.values() if (each := rank.allocation)), "")
        return Step(target, partial(self._requeue, job, open_mode), once)

    async def _requeue(self, job: _Row, open_mode: str) -> str:
        await _run("scontrol", "requeue", job.name)
        try:
            # Only a job that waits can be given another file.
            is_waiting = "RUNNING" not in await _states(job)
            kept = await _in_own_thread(move_next_logs, job.name, open_mode) if is_waiting else ""
        except (SqueueError, Refused) as error:
            return f"Its next run may empty this run's log, and waits out Slurm's own delay: {error}"
        return ". ".join(filter(None, [kept, await self._hasten(job)]))

    async def _hasten(self, job: _Row) -> str:
        """Slurm makes a requeued job wait, by default for two minutes from when its last node is done."""
        try:
            for _ in range(_LOOKS_FOR_THE_END):
                if "COMPLETING" not in (states := await _states(job)):
                    break
                await asyncio.sleep(_LOOK_EVERY)
            else:
                return "Its nodes are slow to end it, so it waits out Slurm's own delay"
            # A start time in the future would be noticed only at the scheduler's next round, up to a minute later.
            if states == {"PENDING"}:
                await asyncio.sleep(self._requeue_delay)
                await _run("scontrol", "update", f"JobId={job.name}", "StartTime=now")
        except (SqueueError, SchedulerError, Refused) as error:
            return f"It waits out Slurm's own delay: {error}"
        return ""


async def _in_own_thread(work: Callable[..., _T], *arguments: object) -> _T:
    return await asyncio.get_running_loop().run_in_executor(_THREADS, work, *arguments)


async def _states(job: _Row) -> set[str]:
    return {row.State for row in await _in_own_thread(_rows, job.JobID)}


def _rows(number: str) -> list[_Row]:
    """The job, and then its other components if it is heterogeneous."""
    rows = map(_Row._make, slurm_table("squeue", "--local", "--states=all", f"--jobs={number}", columns=_Row._fields))
    own = sorted((row for row in rows if number in (row.JobID, row.HetJobID)), key=lambda row: row.JobID != number)
    if not own or own[0].JobID != number:
        raise Refused(f"Slurm has no job {number}")
    return own


def _nodes_named(names: set[str]) -> list[list[str]]:
    """Each one's name, host name and state."""
    table = slurm_table("sinfo", "--all", "--Node", columns=("NodeList", "NodeHost", "StateLong"))
    return list({row[0]: row for row in table if row[0] in names}.values())


def _the_node(name: str, nodes: list[list[str]]) -> list[str]:
    """A daemon goes by its host name, which need not be Slurm's name for the node."""
    found = [node for node in nodes if node[0] == name]
    found = found or [node for node in nodes if _host(node[1]) == _host(name)]
    if len(found) != 1:
        raise Refused(f"no single node of the Slurm job goes by {name}; give its daemon --node.name")
    return found[0]


def _host(name: str) -> str:
    return name.partition(".")[0]


def _drain(node: list[str], case: Case) -> Step:
    name, _, state = node
    if state.startswith(("drain", "down", "fail")):
        raise Refused(f"node {name} is out of service already, and keeps the reason that it has")
    reason = f"Reason=nccl-exporter: {case.breakdown} (incident {case.incident.id})"
    return Step(f"node {name}", partial(_run, "scontrol", "update", f"NodeName={name}", "State=DRAIN", reason))


async def _run(*command: str) -> str:
    try:
        await _in_own_thread(run_slurm, *command)
    except SqueueError as error:
        raise SchedulerError(str(error)) from None
    return ""
