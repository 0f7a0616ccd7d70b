"""The nccl-exporter probe: publishes this rank's place in its collectives, and never harms the job.

Python runs this file at start-up when its folder is on PYTHONPATH. NCCL_EXPORTER_PROBE=0 switches it off.
It needs Python 3.8 and the standard library, never imports torch, patches nothing and prints nothing.
Until torch is imported it only watches imports. Then one thread waits for a process group, reads PyTorch's
Flight Recorder and keeps a record up to date in a memory file. Any error stops that thread for good.

It is one file so that it can be mounted anywhere. It is written so that older Pythons can still compile it.
"""

import _thread
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Dict, List, Optional, Set, Tuple

    Json = Dict[str, Any]

WIRE_VERSION = 1
THREAD_NAME = "nccl_probe"
# A dump of PyTorch's default 2,000 entries holds the GIL for 35 ms and takes 14 MiB; this many, a quarter of that.
BUFFER_ENTRIES = 512
TICK = 0.4
PUBLISH_EVERY = 0.8
FROZEN_AFTER = 3.0
DUMP_EVERY = 20.0
# A new group's numbers are not known until a dump has shown it, so dumps are frequent for a short while.
WARM_UP, WARM_UP_DUMP_EVERY = 8.0, 2.0
BURST, BURST_TICK = 0.25, 0.002
MAX_GROUPS = 128
MAX_TIMINGS = 48
ENV_NAMES = (
    "LOCAL_RANK",
    "MASTER_ADDR",
    "MASTER_PORT",
    "NCCL_EXPORTER_JOB",
    "NCCL_EXPORTER_PAGING",
    "NCCL_EXPORTER_STALL_AFTER",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "SLURM_LOCALID",
    "TORCHELASTIC_RUN_ID",
)
C10D = "torch.distributed.distributed_c10d"
COMMUNICATION_FILES = (
    "torch/distributed/distributed_c10d.py",
    "torch/distributed/_functional_collectives.py",
    "torch/distributed/rendezvous.py",
    "torch/distributed/utils.py",
    "torch/futures/__init__.py",
    "torch/nn/parallel/distributed.py",
)
TELLING_WORDS = ("wait", "wait_tensor", "sleep", "acquire")
SAME_SHAPE_OPS = ("all_reduce", "broadcast", "_all_gather_base", "_reduce_scatter_base")
ELEMENT_BYTES = {"Double": 8, "Long": 8, "Float": 4, "Int": 4, "Half": 2, "BFloat16": 2, "Short": 2}


def clean(text: object) -> str:
    """Short, and free of the lone surrogates that undecodable file names bring."""
    return str(text)[-500:].encode("utf-8", "replace").decode()


def read_text(path: str) -> str:
    with open(path, "rb", buffering=0) as file:
        return file.read().decode("ascii", "replace")


def stat_fields(pid: object) -> "List[str]":
    """/proc/PID/stat from its third field on."""
    return read_text(f"/proc/{pid}/stat").rpartition(")")[2].split()


def moved_bytes(pid: str) -> int:
    return sum(map(int, read_text(f"/proc/{pid}/io").split()[1:4:2]))


def measure_work() -> "Json":
    """CPU time and I/O of this process and its descendants, less the probe's own I/O."""
    ticks = io_bytes = 0
    pids = ["self"]
    for pid in pids:
        try:
            ticks += sum(map(int, stat_fields(pid)[11:15]))
            io_bytes += moved_bytes(pid) - (moved_bytes("thread-self") if pid == "self" else 0)
            if len(pids) < 256:
                for thread in os.listdir(f"/proc/{pid}/task"):
                    pids += read_text(f"/proc/{pid}/task/{thread}/children").split()
        except OSError:
            continue
    return {"cpu_seconds": ticks / os.sysconf("SC_CLK_TCK"), "io_bytes": max(io_bytes, 0)}


class Publisher:
    """Keeps the record in a memory file, and in NCCL_EXPORTER_PROBE_DIR for a daemon that cannot see processes."""

    def __init__(self) -> None:
        self.files: Dict[int, int] = {}  # descriptor to inode
        self.path: Optional[str] = None
        self._opened = False

    def open(self) -> None:
        import contextlib

        if self._opened:
            return
        self._opened = True
        with contextlib.suppress(OSError):
            # The daemon finds the rank and the descriptor by this thread's name, which anyone may read.
            name_thread(f"{THREAD_NAME}:{self._keep(self._memory_file())}")
        folder = os.environ.get("NCCL_EXPORTER_PROBE_DIR")
        if folder:
            with contextlib.suppress(OSError):
                self._open_shared(os.path.abspath(folder))

    @staticmethod
    def _memory_file() -> int:
        if hasattr(os, "memfd_create"):
            return os.memfd_create("nccl-probe")
        # Python builds for an old C library, such as conda's, lack memfd_create.
        return os.open("/dev/shm", os.O_TMPFILE | os.O_RDWR, 0o600)

    def _keep(self, descriptor: int) -> int:
        self.files[descriptor] = os.fstat(descriptor).st_ino
        return descriptor

    def _open_shared(self, folder: str) -> None:
        import fcntl

        path = os.path.join(folder, f"{os.getpid()}-{os.urandom(6).hex()}.probe")
        descriptor = self._keep(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o644))
        self.path = path
        os.fchmod(descriptor, 0o644)
        # The kernel drops this lock when the process dies, however it dies, and a fork does not inherit it.
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def _still_ours(self, descriptor: int) -> bool:
        """A job may close every descriptor and open files of its own under the same numbers."""
        try:
            return os.fstat(descriptor).st_ino == self.files[descriptor]
        except OSError:
            return False

    def write(self, record: "Json") -> None:
        import binascii
        import json

        body = json.dumps(record, separators=(",", ":")).encode()
        data = f"nccl-probe {WIRE_VERSION} {len(body)} {binascii.crc32(body):08x}\n".encode() + body
        for descriptor in list(self.files):
            if not self._still_ours(descriptor):
                raise RuntimeError("the job closed the probe's file")
            try:
                os.pwrite(descriptor, data, 0)
            except OSError:
                # An empty file tells the daemon that it is blind; an old record would look like a stall.
                os.ftruncate(descriptor, 0)

    def unlink(self) -> None:
        if self.path:
            path, self.path = self.path, None
            os.unlink(path)

    def forget(self) -> None:
        """In a forked child: the files are the parent's."""
        for descriptor in self.files:
            if self._still_ours(descriptor):
                os.close(descriptor)
        self.files, self.path = {}, None


class Recorder:
    """One backend's Flight Recorder. NCCL and gloo each have their own."""

    def __init__(self, backend: str, dump: "Callable[[bool, bool, bool], bytes]") -> None:
        import pickle

        self.backend = backend
        self._dump = dump
        self._loads = pickle.loads
        self._raw = b""
        # By pg_id, an index that means something in this process only: (enqueued, started, completed).
        self.status: Dict[str, Tuple[int, int, int]] = {}
        self._destroyed: Set[str] = set()
        self._names: Dict[str, str] = {}
        self._numbers: Dict[str, Tuple[int, int]] = {}
        self._unpolluted: Set[str] = set()
        self._timed_until = -1
        self._completions: List[Tuple[str, int, int, int]] = []

    def poll(self) -> bool:
        """Read the counters, which takes microseconds, and tell whether they moved."""
        raw = self._dump(False, False, False)
        if raw == self._raw:
            return False
        self._raw, before = raw, self.status
        self.status = {
            str(pg_id): (
                int(counters["last_enqueued_collective"]),
                int(counters["last_started_collective"]),
                int(counters["last_completed_collective"]),
            )
            for pg_id, counters in self._loads(raw)["pg_status"].items()
            if str(pg_id) not in self._destroyed
        }
        return self.status != before

    def forget_groups(self) -> None:
        """Destroyed groups stay in the recorder, and their successors take the same names."""
        self._destroyed.update(self.status)
        self.status, self._names, self._numbers = {}, {}, {}

    def in_flight(self) -> bool:
        # With timing on, `started` tells a running kernel from one that is only queued.
        return any((queued if started < 0 else started) > done for queued, started, done in self.status.values())

    def numbers(self) -> "Dict[str, Tuple[int, int]]":
        """Enqueued and completed collectives by PyTorch's group name."""
        for pg_id in self._unpolluted & self.status.keys() & self._numbers.keys():
            enqueued, _, completed = self.status[pg_id]
            self._numbers[pg_id] = (enqueued, max(completed, self._numbers[pg_id][1]))
        return {self._names[pg_id]: self._numbers[pg_id] for pg_id in sorted(self._numbers, key=int)}

    def watch_completions(self, seconds: float) -> None:
        """Gloo does not record when an operation ends, so look often for a moment."""
        deadline = time.monotonic() + seconds
        self.poll()
        looked = time.time_ns()
        while time.monotonic() < deadline:
            time.sleep(BURST_TICK)
            before, now = self.status, time.time_ns()
            if self.poll() and now - looked < 5e9 * BURST_TICK:
                for pg_id in before.keys() & self.status.keys():
                    self._completions.append((pg_id, before[pg_id][2], self.status[pg_id][2], now))
            looked = now

    def read_entries(self) -> "Tuple[List[Json], List[List[Any]]]":
        """Read the whole ring, which holds the GIL for milliseconds. Returns unfinished entries and timings."""
        entries = self._loads(self._dump(True, False, False)).get("entries") or []
        by_group: Dict[str, List[Json]] = {}
        for entry in entries:
            if str(entry["pg_id"]) not in self._destroyed:
                by_group.setdefault(str(entry["pg_id"]), []).append(entry)
        unfinished = [entry for pg_id, group in by_group.items() for entry in self._read_group(pg_id, group)]
        timings = self._timings([entry for entry in entries if entry["record_id"] > self._timed_until])
        if entries:
            self._timed_until = entries[-1]["record_id"]
        return unfinished, timings

    def _read_group(self, pg_id: str, entries: "List[Json]") -> "List[Json]":
        unfinished: List[Json] = []
        for entry in entries:
            if not entry["retired"] and entry["state"] != "completed":
                unfinished.append(entry)
            elif "coalesced" in entry["profiling_name"]:
                unfinished = []  # The parts of a finished batch are never marked as finished themselves.
        collectives = [entry for entry in unfinished if not entry["is_p2p"]]
        last = entries[-1]
        enqueued = last["collective_seq_id"]
        completed = collectives[0]["collective_seq_id"] - 1 if collectives else enqueued
        self._names[pg_id] = last["process_group"][0]
        # The live counters include sends and receives, so they stand in for entries only where there are none.
        polluted = last["p2p_seq_id"] > 0 or (self.backend == "gloo" and last["op_id"] != enqueued)
        if polluted or enqueued < 8:
            self._unpolluted.discard(pg_id)
        else:
            self._unpolluted.add(pg_id)
            if collectives and collectives[0] is entries[0]:
                # The CPU may be further ahead of the GPU than the ring is long.
                completed = min(completed, max(0, self.status.get(pg_id, (0, 0, completed))[2]))
                collectives[0] = dict(collectives[0], collective_seq_id=completed + 1)
                if completed + 1 != entries[0]["collective_seq_id"]:
                    collectives[0].update(profiling_name="unknown")
        self._numbers[pg_id] = (enqueued, max(completed, 0))
        return collectives[:1] + [entry for entry in unfinished if entry["is_p2p"]][:16]

    def _timings(self, entries: "List[Json]") -> "List[List[Any]]":
        ended = {
            (pg_id, op_id): at
            for pg_id, before, after, at in self._completions
            for op_id in range(max(before, after - 8) + 1, after + 1)
        }
        self._completions = []
        timed = []
        for entry in entries:
            if entry.get("duration_ms") is not None:
                timed.append((entry, entry["duration_ms"] / 1e3, "gpu_timing"))
                continue
            end, method = entry["time_discovered_completed_ns"], "watchdog_poll"
            if self.backend == "gloo":
                end, method = ended.get((str(entry["pg_id"]), entry["op_id"])), "host_poll"
            if end and entry["retired"]:
                timed.append((entry, (end - entry["time_created_ns"]) / 1e9, method))
        return [
            [operation(entry), size_bytes(entry), round(seconds, 6), method]
            for entry, seconds, method in timed[-MAX_TIMINGS:]
            if 0 <= seconds < 1e6
        ]


def operation(entry: "Json") -> str:
    """`nccl:send 0->1` is `send`."""
    return clean(entry["profiling_name"].rpartition(":")[2].partition(" ")[0])


def size_bytes(entry: "Json") -> int:
    import math

    return sum(
        math.prod(shape) * ELEMENT_BYTES.get(dtype, 1)
        for shape, dtype in zip(entry["input_sizes"], entry["input_dtypes"])
    )


class Host:
    """Where this process's Python threads stand."""

    def __init__(self, main_thread: int) -> None:
        self._main_thread = main_thread
        self._words: Dict[Tuple[Any, int], List[str]] = {}
        self._position: object = None
        self._moved = 0.0

    @staticmethod
    def _frames() -> "Dict[int, Any]":
        import gc

        # Python 3.11 can deadlock if a collection starts inside this call (CPython gh-106883).
        pause = sys.version_info[:2] == (3, 11) and gc.isenabled()
        if pause:
            gc.disable()
        try:
            frames = sys._current_frames()
        finally:
            if pause:
                gc.enable()
        del frames[_thread.get_ident()]  # Our own frame would form a cycle that keeps the job's frames alive.
        return frames

    def _words_at(self, frame: "Any") -> "List[str]":
        """Which of the telling words the current line has used so far. A C call has no frame of its own."""
        import dis

        key = (frame.f_code, frame.f_lasti)
        if key not in self._words:
            line_starts = dict(dis.findlinestarts(key[0]))
            words: List[str] = []
            name = ""
            for instruction in dis.get_instructions(key[0]):
                if instruction.offset > key[1]:
                    break
                if instruction.offset in line_starts:
                    words = []
                name = instruction.opname
                if name.startswith("LOAD_") and name != "LOAD_CONST" and instruction.argval in TELLING_WORDS:
                    words.append(instruction.argval)
            if name in ("BEFORE_WITH", "SETUP_WITH"):
                words = ["with"]
            elif name.startswith("JUMP"):
                words = ["loop"]
            if len(self._words) > 256:
                self._words.clear()
            self._words[key] = sorted(set(words))
        return self._words[key]

    def _communicating(self, frame: "Any") -> bool:
        code = frame.f_code
        if code.co_filename.endswith(COMMUNICATION_FILES):
            return True
        # Waits in the standard library have Python frames of their own, so a bare `wait` is a Work's or a store's.
        return (
            ("wait" in code.co_names or "wait_tensor" in code.co_names)
            and not code.co_filename.endswith(("/threading.py", "/synchronize.py", "/connection.py"))
            and any(word.startswith("wait") for word in self._words_at(frame))
        )

    def held_up(self, in_flight: bool) -> bool:
        """Whether the main thread is in communication now. DDP waits inside the backward pass."""
        frame = self._frames().get(self._main_thread)
        return frame is not None and (
            self._communicating(frame) or (in_flight and "torch/autograd/" in frame.f_code.co_filename)
        )

    def describe(self, now: float) -> "Tuple[Json, List[Json]]":
        """The main thread's stack, and the arguments of each blocking send or receive."""
        tops = self._frames()
        blocked = [frame for frame in tops.values() if self._communicating(frame)]
        frame = tops.get(self._main_thread)
        words = self._words_at(frame) if frame else []
        position = frame and (id(frame.f_code), frame.f_lasti)
        if self._position not in (None, position):
            self._moved = now
        self._position = position
        frames: List[List[Any]] = []
        while frame and len(frames) < 64:
            frames.append([clean(frame.f_code.co_filename), clean(frame.f_code.co_name), frame.f_lineno or 0])
            frame = frame.f_back
        stack = {
            "frames": frames,
            "words": words,
            "blocked": bool(blocked),
            "interpreting": words == ["loop"] or now - self._moved < 3,
        }
        calls = [
            dict({name: frame.f_locals.get(name) for name in ("src", "dst", "group", "group_src", "group_dst")}, op=op)
            for frame, op in ((frame, frame.f_code.co_name) for frame in blocked)
            if op in ("send", "recv") and frame.f_code.co_filename.endswith(COMMUNICATION_FILES[0])
        ]
        return stack, calls

    def reset(self) -> None:
        self._position, self._moved = None, 0.0


class World:
    """This rank's identity and process groups. It keeps no group alive, which would keep its threads alive."""

    def __init__(self, c10d: "Any") -> None:
        import weakref

        self._c10d = c10d
        default = c10d.GroupMember.WORLD
        self._default = weakref.ref(default)
        self.groups: Dict[str, Json] = {}
        self._default_name = c10d._world.pg_names[default]
        config = str(c10d.get_backend(default))
        method = str(getattr(c10d, "_default_pg_init_method", ""))
        self.identity = {
            "rank": default.rank(),
            "world_size": default.size(),
            "env": {name: clean(os.environ[name]) for name in ENV_NAMES if name in os.environ},
            "rendezvous": clean(method.partition("?")[0]) if method.startswith(("tcp:", "file:")) else None,
            "ray": "ray._private.worker" in sys.modules and "RAY_RAYLET_PID" in os.environ,
            "backend": (self._backends(default, config) or ["other"])[0],
        }

    def _backends(self, group: "Any", config: str) -> "List[str]":
        config += str(getattr(self._c10d._world, "pg_backend_config", {}).get(group, ""))
        return [backend for backend in ("nccl", "gloo") if backend in config]

    def is_current(self) -> bool:
        default = self._default()
        return default is not None and default is self._c10d.GroupMember.WORLD

    def refresh(self) -> None:
        world = self._c10d._world
        groups = {}
        for group, name in list(world.pg_names.items())[:MAX_GROUPS]:
            ranks = world.pg_group_ranks.get(group)
            if name in self.groups:
                groups[name] = self.groups[name]
            elif ranks:
                # Groups made by one split share a name, but no member.
                label = name if name == self._default_name else f"{name[:16]}@{min(ranks)}"
                backends = self._backends(group, str(world.pg_map.get(group, ("",))[0]))
                groups[name] = {"label": label, "members": ranks, "backends": backends}
        self.groups = groups

    def label(self, name: str, backend: str) -> str:
        """A group with two backends counts its collectives twice over, so the second gets a name of its own."""
        group = self.groups[name]
        return clean(group["label"] + ("/" + backend if group["backends"][1:] == [backend] else ""))

    def enqueued_in_all(self) -> int:
        """Moves with every operation, gloo's sends and receives included. It means nothing across ranks."""
        total = 0
        for group in list(self._c10d._world.pg_names):
            try:
                total += group._get_sequence_number_for_group()
            except (AttributeError, RuntimeError):
                continue
        return total

    def global_rank(self, name: str, group_rank: int) -> "Optional[int]":
        members = self.groups.get(name, {}).get("members", {})
        return next((rank for rank, index in members.items() if index == group_rank), None)

    def pending_entry(self, entry: "Json", backend: str) -> "Json":
        name, op = entry["process_group"][0], operation(entry)
        pending: Json = {"op": op, "timeout": entry["timeout_ms"] / 1e3 if entry.get("timeout_ms", 0) > 0 else None}
        if entry["is_p2p"]:
            pending["peer"] = self._peer(name, entry["profiling_name"])
        elif name in self.groups:
            pending.update(group=self.label(name, backend), seq=entry["collective_seq_id"])
            if op in SAME_SHAPE_OPS:
                pending["shape"] = f"{size_bytes(entry)} bytes"
        return pending

    def _peer(self, name: str, title: str) -> "Optional[int]":
        """NCCL titles a send `nccl:send 0->1` and a receive `nccl:recv 1<-0`, in ranks of the group."""
        import re

        ends = re.search(r" (\d+)(?:->|<-)(\d+)$", title)
        if ends and self.global_rank(name, int(ends.group(1))) == self.identity["rank"]:
            return self.global_rank(name, int(ends.group(2)))
        return None

    def pending_call(self, call: "Json") -> "Json":
        side = "dst" if call["op"] == "send" else "src"
        peer = call[side]
        if peer is None and call["group_" + side] is not None:
            peer = self.global_rank(
                self._c10d._world.pg_names.get(call["group"], self._default_name), call["group_" + side]
            )
        return {"op": call["op"], "peer": peer if isinstance(peer, int) and peer >= 0 else None}


def bind_thread_to_gpu() -> "Optional[str]":
    """Make this thread safe for a dump's CUDA event queries, and return the UUID of the rank's GPU.

    Otherwise a query would open a context on GPU 0, or break a graph capture under way in another thread.
    """
    import ctypes

    torch = sys.modules["torch"]
    if not torch.cuda.is_initialized():
        return None
    in_use = [index for index in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(index)]
    if not in_use:
        return None
    # A stray context on GPU 0 is common, so the highest is the rank's own.
    torch.cuda.set_device(in_use[-1])
    if not getattr(torch.version, "hip", None):
        relaxed = ctypes.c_int(2)
        ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(relaxed))
    uuid = getattr(torch.cuda.get_device_properties(in_use[-1]), "uuid", None)
    return f"GPU-{uuid}" if uuid else ""


def torch_version() -> "Tuple[int, ...]":
    return tuple(int(part) for part in str(sys.modules["torch"].__version__).split(".")[:2])


class Probe:
    """Turns looks at the recorders and the host into records. The time is an argument of `tick`."""

    def __init__(self, c10d: "Any", native: "Any", main_thread: int) -> None:
        self._c10d = c10d
        self._host = Host(main_thread)
        self.world: Optional[World] = None
        dumps = (("nccl", getattr(native, "_dump_nccl_trace", None)), ("gloo", getattr(native, "_dump_fr_trace", None)))
        self._recorders = [Recorder(name, dump) for name, dump in dumps if dump and torch_version() >= (2, 5)]
        self.record: Json = {
            "pid": os.getpid(),
            "start_ticks": int(stat_fields("self")[19]),
            "torch": clean(sys.modules["torch"].__version__),
        }
        self._scale = max(1, buffer_entries() // BUFFER_ENTRIES)
        self._progress: Optional[float] = None
        self._pauses: List[Tuple[float, float]] = []
        self._enqueued: Optional[int] = None
        self._groups_used = 0
        self._warm_until = 0.0
        self._unfinished: Optional[List[Json]] = None  # from a dump taken since the rank froze
        self._timings: List[List[Any]] = []
        self._timed = self._ticked = self._communicating = 0.0
        self._batch = 0

    def tick(self, now: float) -> None:
        if self.world and not self.world.is_current():
            for recorder in self._recorders:
                recorder.poll()
            self._read_entries(now)
            self.record["groups"] = self._groups()
            for recorder in self._recorders:
                recorder.forget_groups()
            self.world = None
        if not self.world:
            if not self._c10d.is_initialized():
                return
            self.world = World(self._c10d)
            self.record.update(self.world.identity)
            self._progress, self._ticked = None, now
        if self._moved(self.world):
            self._note_progress(now)
        used = sum(len(recorder.status) for recorder in self._recorders)
        if used > self._groups_used:
            self._warm_until = now + WARM_UP
        self._groups_used = used
        in_flight = any(recorder.in_flight() for recorder in self._recorders)
        if in_flight if self.record["backend"] == "nccl" else self._host.held_up(in_flight):
            self._communicating += min(now - self._ticked, 3 * TICK)
        self._ticked = now

    def _moved(self, world: World) -> bool:
        if [recorder for recorder in self._recorders if recorder.poll()]:
            self._enqueued = None
            # Waiting in the very first collective is still start-up.
            return any(done > 0 for recorder in self._recorders for _, _, done in recorder.status.values())
        before, self._enqueued = self._enqueued, world.enqueued_in_all()
        return before not in (None, self._enqueued) and (self._progress is not None or self._enqueued > 2)

    def _note_progress(self, now: float) -> None:
        if self._progress is not None and now - self._progress > FROZEN_AFTER:
            recent = [pause for pause in self._pauses if now - pause[1] < 3600]
            self._pauses = sorted([*recent, (round(now - self._progress, 1), now)], reverse=True)[:4]
        self._progress = now
        self._unfinished = None
        self._host.reset()

    def dump_period(self, now: float) -> float:
        """0 while there is nothing new to read. It is the same on all ranks, so they all pause together."""
        if not self.world or self._unfinished is not None or self._progress is None:
            return 0
        return WARM_UP_DUMP_EVERY * self._scale if now < self._warm_until else DUMP_EVERY * self._scale

    def watch_and_dump(self, seconds: float) -> None:
        """Dump after `seconds`, and use the wait to time gloo's operations."""
        gloo = [recorder for recorder in self._recorders if recorder.backend == "gloo" and recorder.status]
        if gloo and self.record["backend"] == "gloo":
            before = gloo[0].status
            gloo[0].watch_completions(seconds)
            if gloo[0].status != before:
                self._note_progress(time.monotonic())
        else:
            time.sleep(seconds)
        self._read_entries(time.monotonic())

    def _read_entries(self, now: float) -> "List[Json]":
        if not self.world:
            return []
        if self.world.is_current():
            self.world.refresh()
        pending: List[Json] = []
        timings: List[List[Any]] = []
        for recorder in self._recorders:
            if recorder.status:
                if recorder.backend == "nccl" and self.record.get("gpu_uuid") is None:
                    self.record["gpu_uuid"] = bind_thread_to_gpu()
                unfinished, timed = recorder.read_entries()
                pending += [self.world.pending_entry(entry, recorder.backend) for entry in unfinished]
                timings += timed
        if timings:
            self._timings, self._timed, self._batch = timings, now, self._batch + 1
        return pending

    def _groups(self) -> "List[Json]":
        if not self.world:
            return list(self.record.get("groups", ()))
        groups = []
        for recorder in self._recorders:
            numbers = recorder.numbers()
            for name, known in self.world.groups.items():
                if recorder.backend in known["backends"]:
                    group = {"name": self.world.label(name, recorder.backend), "torch_name": clean(name)}
                    enqueued, completed = numbers.get(name, (None, None))
                    groups.append(dict(group, size=len(known["members"]), enqueued=enqueued, completed=completed))
        return groups[:MAX_GROUPS]

    def _limit(self) -> "Optional[str]":
        backend = self.record["backend"]
        if backend == "other":
            return "only the NCCL and gloo backends have a recorder"
        if not any(recorder.backend == backend for recorder in self._recorders):
            needed = "2.5" if backend == "nccl" else "2.8"
            return f"sequence numbers on {backend} need torch {needed} or later"
        if backend == "nccl" and any(os.environ.get(p + "NCCL_BLOCKING_WAIT") == "1" for p in ("", "TORCH_")):
            return "TORCH_NCCL_BLOCKING_WAIT removes the thread that counts completions"
        if self.world and self._progress is not None and not self._groups_used and buffer_entries() <= 0:
            return "the job switched the Flight Recorder off"
        return None

    def describe(self, now: float, final: bool = False) -> "Json":
        """The record to publish. With `final`, the numbers are exact whatever it costs."""
        frozen = self._progress is not None and now - self._progress >= min(FROZEN_AFTER * self._scale, 6)
        if self.world and self.world.is_current():
            self.world.refresh()
        if final or (frozen and self._unfinished is None):
            self._unfinished = self._read_entries(now)
        record = dict(
            self.record,
            written=now,
            limit=self._limit(),
            progress=self._progress,
            pauses=[length for length, ended in self._pauses if now - ended < 3600],
            communication_seconds=round(self._communicating, 2),
            groups=self._groups(),
            timing_batch=self._batch,
            timings=self._timings if now - self._timed < 5 else [],
        )
        if frozen and not final:
            stack, calls = self._host.describe(now)
            pending = (self._unfinished or []) + [self.world.pending_call(call) for call in calls if self.world]
            record.update(stack=stack, work=measure_work(), pending=pending[: 2 * MAX_GROUPS])
        return record


class Runner:
    """The probe's thread, and what must happen to it at a fork and at exit."""

    def __init__(self) -> None:
        self._publisher = Publisher()
        self._probe: Optional[Probe] = None
        self._stopped = False
        self._lock = _thread.allocate_lock()

    def install(self) -> None:
        import atexit

        atexit.register(self._quietly, self._at_exit)
        os.register_at_fork(after_in_child=lambda: self._quietly(self._in_child))
        self._start()

    @staticmethod
    def _quietly(action: "Callable[[], object]") -> None:
        try:
            action()
        except Exception:
            return

    def _start(self) -> None:
        import threading

        # A bare thread is not listed by `threading`, and the interpreter does not wait for it.
        _thread.start_new_thread(self._quietly, (lambda: self._run(threading.main_thread().ident or 0),))

    def _in_child(self) -> None:
        was_rank = self._stopped or sys.modules[C10D].is_initialized()
        self._stopped, self._probe, self._lock = True, None, _thread.allocate_lock()
        self._publisher.forget()
        # A rank's child is a DataLoader worker or the like. Any other child may yet become a rank.
        if not was_rank:
            self._stopped = False
            self._start()

    def _at_exit(self) -> None:
        # A thread that is inside torch while the interpreter shuts down can abort the process.
        was_running, self._stopped = not self._stopped, True
        try:
            if self._lock.acquire(timeout=2) and was_running and self._probe and "rank" in self._probe.record:
                self._probe.tick(time.monotonic())
                # On NCCL an entry dump queries the GPU, which may be the very thing that failed.
                exact = self._probe.record["backend"] == "gloo"
                self._publisher.write(self._probe.describe(time.monotonic(), final=exact))
        finally:
            self._publisher.unlink()

    def _run(self, main_thread: int) -> None:
        import _signal  # type: ignore[import-not-found]

        # A signal delivered to this thread would not interrupt a system call of the main thread.
        _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        name_thread(THREAD_NAME)
        try:
            self._wait_for_group()
            self._watch(main_thread)
        except Exception as error:
            self._stopped = True
            reason = clean(f"{type(error).__name__}: {error}")
        else:
            return
        if self._probe and "rank" in self._probe.record:
            self._publisher.open()
            self._quietly(self._publisher.unlink)
            self._publisher.write(dict(self._probe.record, written=time.monotonic(), off=reason))
            # The daemon finds the record by this thread's name, so the thread stays, and never wakes.
            parked = _thread.allocate_lock()
            parked.acquire()
            parked.acquire()

    def _wait_for_group(self) -> None:
        while True:
            time.sleep(0.5)
            with self._lock:
                # Until it has finished importing, the module lacks some of its names.
                c10d = sys.modules.get(C10D)
                ready = c10d is not None and hasattr(c10d, "init_process_group") and c10d.is_initialized()
                if ready or self._stopped:
                    return

    def _watch(self, main_thread: int) -> None:
        published = phase = 0.0
        failures = 0
        while True:
            with self._lock:
                if self._stopped:
                    return
                try:
                    published = self._look(main_thread, published)
                    failures = 0
                except Exception:
                    # A look can fall in the middle of a group's creation or destruction.
                    failures += 1
                    if failures == 3:
                        raise
            # Uneven ticks, so that samples do not fall into step with the training loop.
            phase = (phase + 0.618034) % 1
            time.sleep(TICK * (0.75 + phase / 2))

    def _look(self, main_thread: int, published: float) -> float:
        """One tick. Returns when the record was last published."""
        if self._probe is None:
            self._probe = Probe(sys.modules[C10D], sys.modules["torch"]._C._distributed_c10d, main_thread)
        probe = self._probe
        probe.tick(time.monotonic())
        if "rank" not in probe.record:
            return published
        self._publisher.open()
        period = probe.dump_period(time.monotonic())
        until_dump = -time.time() % period if period else float("inf")
        if until_dump < 1.25 * TICK + BURST:
            time.sleep(max(0, until_dump - BURST))
            probe.watch_and_dump(min(until_dump, BURST))
            probe.tick(time.monotonic())
        now = time.monotonic()
        if now - published < PUBLISH_EVERY:
            return published
        self._publisher.write(probe.describe(now))
        return now


def name_thread(name: str) -> None:
    try:
        with open("/proc/thread-self/comm", "wb", buffering=0) as file:
            file.write(name.encode())
    except OSError:
        return


def buffer_entries() -> int:
    size = os.environ.get("TORCH_FR_BUFFER_SIZE") or os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE") or "0"
    return int(size) if size.isdecimal() else 0


def switch_recorder_on() -> None:
    if buffer_entries() <= 0:
        # Newer releases print a warning when they find the older name.
        name = "TORCH_FR_BUFFER_SIZE" if torch_version() >= (2, 8) else "TORCH_NCCL_TRACE_BUFFER_SIZE"
        os.environ[name] = str(BUFFER_ENTRIES)


class ImportWatcher:
    """Sits on `sys.meta_path`, finds nothing, and starts the probe when the job imports torch.distributed."""

    started = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == C10D and not self.started:
            self.started = True
            if switched_on():
                Runner._quietly(switch_recorder_on)
                Runner._quietly(Runner().install)

    def invalidate_caches(self) -> None:
        return


def switched_on() -> bool:
    return os.environ.get("NCCL_EXPORTER_PROBE", "").strip().lower() not in ("0", "false", "no", "off")


def run_next_sitecustomize() -> None:
    """Import the sitecustomize that this file hides, so that it runs, and fails, just as it would have."""
    from importlib.machinery import PathFinder

    here = os.path.dirname(os.path.abspath(__file__))
    folders = [os.path.abspath(folder) for folder in sys.path]
    # Only later folders, so that two copies of this file cannot call each other for ever.
    later = [folder for folder in folders[folders.index(here) :] if folder != here] if here in folders else []
    spec = PathFinder.find_spec("sitecustomize", later)
    if spec and spec.loader:
        from importlib.util import module_from_spec

        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    if (
        sys.version_info >= (3, 8)
        and switched_on()
        and not any(type(finder).__name__ == "ImportWatcher" for finder in sys.meta_path)
    ):
        sys.meta_path.insert(0, ImportWatcher())
    run_next_sitecustomize()
