"""Just enough of torch.distributed for the probe, with a recorder that behaves as torch 2.14's for NCCL does.

It is for what the stand-in cannot show, such as CUDA graphs, and for ranks that must cost almost nothing.
"""

import pickle
from datetime import timedelta
from types import SimpleNamespace


class ProcessGroupNCCL:
    """It serves as both the group and its backend."""

    options = SimpleNamespace(_timeout=timedelta(minutes=10))

    def __init__(self, uid, rank, size):
        self.uid, self.rank, self.size = uid, (lambda: rank), (lambda: size)
        self.collectives = self.transfers = 0

    def name(self):
        return "nccl"

    def _get_sequence_number_for_group(self):
        return self.collectives

    def _get_backend(self, device):
        return self


class FakeNccl:
    def __init__(self, rank=5, world=8, version="2.8.0+cu128", ring=512):
        self.rank, self.world, self.ring = rank, world, ring
        self.entries, self.status, self.groups = [], {}, {}
        self.entry_dumps = []  # whether each was of the unfinished only
        self._next_id = self._next_record = 0
        self.c10d = SimpleNamespace(
            _world=SimpleNamespace(pg_names={}, pg_group_ranks={}, pg_map={}),
            GroupMember=SimpleNamespace(WORLD=None),
            is_initialized=lambda: self.c10d.GroupMember.WORLD is not None,
            get_rank=lambda: rank,
            get_world_size=lambda: world,
        )
        self.torch = SimpleNamespace(
            __version__=version,
            _C=SimpleNamespace(_distributed_c10d=SimpleNamespace(_dump_nccl_trace=self.dump)),
            cuda=SimpleNamespace(is_initialized=lambda: False),
            device=str,
            version=SimpleNamespace(hip=None),
        )
        self.init()

    def init(self):
        self.c10d.GroupMember.WORLD = self.new_group("0", range(self.world))

    def destroy(self):
        self.c10d.GroupMember.WORLD = None
        for table in (self.groups, *vars(self.c10d._world).values()):
            table.clear()

    def new_group(self, name, ranks):
        ranks, world = list(ranks), self.c10d._world
        group = self.groups[name] = ProcessGroupNCCL(self._next_id, ranks.index(self.rank), len(ranks))
        world.pg_names[group], world.pg_map[group] = name, ("nccl", None)
        world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
        self._next_id += 1
        return group

    def record(self, name, title, is_p2p=False, dtype="BFloat16"):
        group = self.groups[name]
        entry = {
            "record_id": self._next_record,
            "pg_id": group.uid,
            "process_group": (name, "undefined"),
            "collective_seq_id": group.collectives,
            "p2p_seq_id": group.transfers,
            "op_id": group.collectives + group.transfers,
            "is_p2p": is_p2p,
            "profiling_name": title,
            "input_sizes": [[1024, 256]],
            "input_dtypes": [dtype],
            "time_created_ns": 10**18,
            "state": "scheduled",
            "retired": False,
            "timeout_ms": 600_000,
        }
        self._next_record += 1
        self.entries.append(entry)
        del self.entries[: -self.ring]
        names = ("last_enqueued_collective", "last_started_collective", "last_completed_collective")
        self.status.setdefault(str(group.uid), dict.fromkeys(names, -1))
        return entry

    def _hand_to_watchdog(self, entry, number):
        self.status[str(entry["pg_id"])]["last_enqueued_collective"] = number
        return entry, number

    def enqueue(self, group="0", title="nccl:all_reduce", **details):
        """Returns the work, for `complete`."""
        self.groups[group].collectives += 1
        return self._hand_to_watchdog(self.record(group, title, **details), self.groups[group].collectives)

    def transfer(self, *titles, group="0", batched=False, captured=False):
        self.groups[group].transfers += 1
        entry = [self.record(group, f"nccl:{title}", is_p2p=True) for title in titles][-1]
        if captured:
            return None
        last = self.record(group, "nccl:coalesced") if batched else entry
        return self._hand_to_watchdog(last, self.groups[group].transfers)

    def complete(self, work, **fields):
        entry, number = work
        entry.update(state="completed", retired=True, **fields)
        self.status[str(entry["pg_id"])]["last_completed_collective"] = number

    def run(self, count, **options):
        for _ in range(count):
            self.complete(self.enqueue(**options))

    def dump(self, collectives, stacks, only_active):
        assert only_active or not stacks, "stack traces of a whole ring are slow"
        document = {"version": "2.10", "pg_status": self.status}
        if collectives:
            self.entry_dumps.append(only_active)
            document["entries"] = [each for each in self.entries if not (only_active and each["state"] == "completed")]
        if stacks:
            document["entries"] = [{**each, "frames": each.get("callers", [])} for each in document["entries"]]
        return pickle.dumps(document, protocol=2)
