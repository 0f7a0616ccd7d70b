"""Follows one rank from one assessment to the next, and gives its evidence."""

import re

from nccl_exporter.blame import RankEvidence, Sign
from nccl_exporter.blame.evidence import Exit
from nccl_exporter.events.base import Instant
from nccl_exporter.events.probe import Stack
from nccl_exporter.events.ranks import LoaderSeen, RankState, StackRequest
from nccl_exporter.events.schedulers import Allocation, Pod, SlurmJob
from nccl_exporter.identity import environment
from nccl_exporter.live.alibi import Alibi
from nccl_exporter.live.communication import CommunicationWindow
from nccl_exporter.live.evidence import is_held_up, positions_of, waits_of, waits_to_be_fed
from nccl_exporter.live.excuses import ExcuseReader
from nccl_exporter.live.pace_watch import PaceWatch
from nccl_exporter.live.rank_signs import SignReader, is_starting
from nccl_exporter.live.rank_state import Situation, current_stack, decide, has_moved_on, main_call
from nccl_exporter.live.stack_reading import may_be_in_the_driver
from nccl_exporter.live.start_up import StartUpLooks
from nccl_exporter.parsers.frames import user_frame, waits_for_loader
from nccl_exporter.state.node import NodeState
from nccl_exporter.state.rank import Rank
from nccl_exporter.text import printable

# Evidence is gathered this long before the threshold, so that it is there in time.
_SIGNS_LEAD = 8.0
_STACK_LEAD = 3.0
# A busy rank's line changes all the time, and each change is a new series.
_FRAME_KEPT = 60.0
_LOADER_LOOK_EVERY = 30.0
_INFRASTRUCTURE_XID_WINDOW = 120.0
_VERSION = re.compile(r"\d[\w.+-]{0,39}", re.ASCII)


def quiet_after(threshold: float) -> float:
    """The seconds without progress after which a rank is looked at closely."""
    return max(threshold - _SIGNS_LEAD, threshold / 5)


class RankWatch:
    def __init__(self, state: NodeState, rank: Rank, *, learns: bool) -> None:
        self._node, self._rank = state, rank
        self._excuses = ExcuseReader(learns=learns)
        self._alibi, self._signs, self._start_up_looks = Alibi(), SignReader(), StartUpLooks()
        self._communication = CommunicationWindow()
        self._pace = PaceWatch(rank)
        self._state = RankState.STARTING
        self._frame, self._frame_at, self._excused = "", 0.0, (False, False)
        self.is_quiet = False  # so the sources should look at it more closely
        self.thread: int | None = None  # the one that trains
        self._loader: LoaderSeen | None = None
        self._stack_is_due = self._start_up_look_is_due = False

    def evidence(self, at: Situation, now: Instant, logged_exit_code: int | None) -> RankEvidence:
        rank = self._rank
        state = RankState.TERMINATING if rank.ended and self._state is RankState.TERMINATING else decide(rank, at)
        quiet_for = at.now - at.progress if at.progress is not None and not rank.ended else 0.0
        self.is_quiet = quiet_for > quiet_after(at.threshold)
        self._stack_is_due = quiet_for > max(at.threshold - _STACK_LEAD, at.threshold / 2)
        self._start_up_look_is_due = is_starting(state, at) and self._start_up_looks.is_due(rank, at)
        record = rank.record
        may_wait = record is not None and (state is RankState.WAITING or is_starting(state, at))
        waits = waits_of(record.pending, current_stack(rank, at.now)) if record and may_wait else ()
        signs = self._signs.read(rank, state, waits, at)
        excuses = self._excuses.read(rank, state, at)
        stands_still = bool(signs) or excuses.in_debugger
        stack = current_stack(rank, at.now) if quiet_for > at.threshold or stands_still else None
        has_alibi = self._alibi.holds(rank, state, at)
        since = self._signs.connecting_since or at.progress
        if latest := current_stack(rank, at.now) or (rank.spied and rank.spied.stack):
            self.thread = latest.thread
        loader = rank.loader if stack and waits_for_loader(stack.frames) else None
        is_news = state != self._state or (loader is None) != (self._loader is None) or not self._frame
        is_news |= (excuses.in_debugger, excuses.awaits_input) != self._excused
        self._excused = excuses.in_debugger, excuses.awaits_input
        if is_news or (loader and loader.has_died) or at.now - self._frame_at > _FRAME_KEPT:
            self._frame, self._frame_at, self._loader = _line(stack, loader) if stack else "", at.now, loader
        self._state = state
        pod, slurm = self._node.owners_of(rank.process)
        measuring = record if record and not record.hides_communication else None
        version = rank.last_record and _VERSION.match(rank.last_record.torch)
        groups = record.groups if record and rank.has_seqnums else ()
        waits = waits if signs & {Sign.WAITING, Sign.CONNECTING} else ()
        positions = positions_of(groups, with_enqueued=Sign.UNWATCHED in signs or is_held_up(waits, stack))
        # A code in the log may be of an earlier run, so it gives way to what is seen of the rank itself.
        code = logged_exit_code if rank.exit_code is None else rank.exit_code
        return RankEvidence(
            rank=rank.number,
            node=self._node.node,
            signs=frozenset(signs | {Sign.EXCUSED} if signs and has_alibi else signs),
            positions=positions if rank.has_seqnums else None,
            waits=waits,
            exit=Exit(rank.ended.wall_as_of(now), code) if rank.ended else None,
            quiet_since=round(now.wall - (now.mono - since), 2) if signs and since is not None else None,
            gpu_uuid=printable(rank.gpu_uuid),
            state=state,
            started=rank.started.wall_as_of(now),
            rejoined=_wall_time(rank.rejoined, now),
            never_joined=rank.has_never_joined,
            first_progress=_wall_time(record.first_progress if record else None, now),
            last_progress=_wall_time(at.progress, now),
            stood_still=round(max(at.age if since is None else at.now - since, 0), 1) if stands_still else 0,
            timeout=record.timeout if record and signs else None,
            **excuses._asdict(),
            waits_to_be_fed=state is RankState.WAITING and waits_to_be_fed(waits, stack),
            has_hardware_trouble=bool(signs) and self._has_hardware_trouble(at, now),
            is_clear_of_driver=not (rank.backend == "nccl" and stack and _may_be_in_the_driver(rank, stack)),
            hides_starts=record is not None and record.hides_starts,
            line=self._frame,
            pid=rank.process.pid,
            pod=pod.name if pod else "",
            allocation=_allocation(rank, pod, slurm),
            communication_share=self._communication.share(measuring) if measuring and measuring.progress else None,
            communication_seconds=measuring.communication_seconds if measuring else None,
            feeding_seconds=record.feeding_seconds if record else 0,
            pace=self._pace.update(at.gpu, now),
            activity_seconds=record.activity_seconds if record else {},
            local_rank=environment.local_rank(rank.env),
            backend=rank.backend,
            torch=version[0] if version else "unknown",
            groups=groups,
            notes=tuple(map(printable, rank.notes)),
            recorder_trouble=rank.recorder_trouble,
            frames=stack.frames if stack else (),
            worker_frames=loader.frames if loader else (),
            thread_frames=stack.thread_frames if stack else (),
            native_frames=rank.spied.native if stack and rank.spied else (),
        )

    def _has_hardware_trouble(self, at: Situation, now: Instant) -> bool:
        rank = self._rank
        since = now.wall - (now.mono - (at.progress or now.mono)) - _INFRASTRUCTURE_XID_WINDOW
        return (
            (rank.run_state == "D" and not rank.ended and not rank.signs.working(at.now))
            or (at.gpu is not None and at.gpu.lost)
            or any(
                xid.uuid == rank.gpu_uuid != "" and xid.severity == "critical" and (xid.tally.last_time or 0) > since
                for xid in self._node.gpus.view().xids
            )
        )

    def loader_request(self, now: float) -> StackRequest | None:
        rank = self._rank
        stack = current_stack(rank, now) if self._stack_is_due else None
        is_due = rank.loader is None or now - rank.loader_at > _LOADER_LOOK_EVERY
        if stack and is_due and rank.process.pid is not None and waits_for_loader(stack.frames):
            return StackRequest(rank.process.key, rank.process.pid, stalled=False, of_workers=True)
        return None if self.is_quiet else self._pace.worker_request(now)

    def stack_request(self, now: float, *, stalled: bool, native: bool) -> StackRequest | None:
        """A probe that can run reports its own stack. py-spy is for the others, and for native frames."""
        rank, wants_native = self._rank, native and stalled
        if rank.process.pid is not None and self._start_up_look_is_due:
            return StackRequest(rank.process.key, rank.process.pid, stalled=False)
        if rank.process.pid is None or not self._stack_is_due or (rank.probe_is_fresh(now) and not wants_native):
            return None
        spied = rank.spied
        lacks_native = wants_native and spied is not None and not spied.native
        # A thread that stays in one call has the same stack as before.
        keeps_for = 60 if rank.signs.parked_since is not None and not lacks_native else 10
        if spied is None or spied.at < max(now - keeps_for, rank.signs.thread_changed_at) or has_moved_on(rank):
            return StackRequest(rank.process.key, rank.process.pid, stalled)
        return None


def _may_be_in_the_driver(rank: Rank, stack: Stack) -> bool:
    return may_be_in_the_driver(stack) and (rank.record is not None or main_call(rank, stack) not in ("file", "input"))


def _wall_time(mono: float | None, now: Instant) -> float | None:
    return None if mono is None else max(round(now.wall - (now.mono - mono), 2), 0)


def _allocation(rank: Rank, pod: Pod | None, slurm: SlurmJob | None) -> Allocation | None:
    if pod:
        is_shared = rank.is_on_ray or pod.hosts_many_jobs or rank.is_under_slurm
        return Allocation(pod_uid=pod.uid, workload=pod.workload or "", is_shared=is_shared)
    open_mode = mode if (mode := rank.env.get("SLURM_OPEN_MODE", "")) in ("a", "t") else ""
    return Allocation(slurm_job=slurm.job_id, is_shared=rank.is_on_ray, open_mode=open_mode) if slurm else None


def _line(stack: Stack, loader: LoaderSeen | None) -> str:
    if loader and loader.frames:
        return f"{user_frame(loader.frames)} (in a DataLoader worker)"
    if stack.thread_frames:
        return f"{user_frame(stack.thread_frames)} (in a thread that it waits for)"
    return user_frame(stack.frames) + (" (a DataLoader worker has died)" if loader and loader.has_died else "")
