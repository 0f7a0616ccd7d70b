"""Just enough of torch.distributed for the probe, with an NCCL recorder that dumps in the documented schema."""

import pickle
from types import SimpleNamespace


class ProcessGroup:
    def __init__(self, rank, size):
        self.rank, self.size = (lambda: rank), (lambda: size)
        self.operations = 0

    def _get_sequence_number_for_group(self):
        return self.operations


class FakeNccl:
    def __init__(self, rank=5, world=8, version="2.8.0+cu128", ring=512):
        self.rank, self.world, self.ring = rank, world, ring
        self.entries, self.status, self.counters, self.ids = [], {}, {}, {}
        self.entry_dumps = 0
        self.next_id = 0
        self.c10d = SimpleNamespace(
            _world=SimpleNamespace(pg_names={}, pg_group_ranks={}, pg_map={}),
            GroupMember=SimpleNamespace(WORLD=None),
            get_backend=lambda group: "nccl",
            is_initialized=lambda: self.c10d.GroupMember.WORLD is not None,
        )
        self.native = SimpleNamespace(_dump_nccl_trace=self.dump)
        self.c10d.init_process_group = self.init
        self.torch = SimpleNamespace(
            __version__=version,
            _C=SimpleNamespace(_distributed_c10d=self.native),
            cuda=SimpleNamespace(is_initialized=lambda: False),
        )
        self.init()

    def init(self):
        self.c10d.GroupMember.WORLD = self.new_group("0", range(self.world))

    def destroy(self):
        self.c10d.GroupMember.WORLD = None
        for table in vars(self.c10d._world).values():
            table.clear()

    def new_group(self, name, ranks):
        ranks = list(ranks)
        group, world = ProcessGroup(ranks.index(self.rank), len(ranks)), self.c10d._world
        world.pg_names[group], world.pg_map[group] = name, ("nccl", None)
        world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
        self.ids[name], self.counters[name] = self.next_id, {False: 0, True: 0}
        self.next_id += 1
        return group

    def enqueue(self, group="0", title="nccl:all_reduce", p2p=False, new_number=True):
        counters = self.counters[group]
        counters[p2p] += new_number
        entry = {
            "record_id": len(self.entries),
            "pg_id": self.ids[group],
            "process_group": (group, "undefined"),
            "collective_seq_id": counters[False],
            "p2p_seq_id": counters[True],
            "op_id": len(self.entries) + 1,
            "is_p2p": p2p,
            "profiling_name": title,
            "input_sizes": [[1024, 256]],
            "input_dtypes": ["BFloat16"],
            "time_created_ns": 10**18,
            "time_discovered_started_ns": None,
            "time_discovered_completed_ns": None,
            "state": "scheduled",
            "retired": False,
            "timeout_ms": 600_000,
        }
        self.entries.append(entry)
        self._counters(entry)["last_enqueued_collective"] = counters[p2p]
        return entry

    def complete(self, entry, duration_ms=None):
        entry.update(state="completed", retired=True, time_discovered_completed_ns=10**18 + 70_000_000)
        if duration_ms is not None:
            entry["duration_ms"] = duration_ms
        self._counters(entry)["last_completed_collective"] = entry[
            "p2p_seq_id" if entry["is_p2p"] else "collective_seq_id"
        ]

    def run(self, count, **options):
        for _ in range(count):
            self.complete(self.enqueue(**options))

    def _counters(self, entry):
        names = ("last_enqueued_collective", "last_started_collective", "last_completed_collective")
        return self.status.setdefault(str(entry["pg_id"]), dict.fromkeys(names, -1))

    def dump(self, collectives, stacks, only_active):
        assert not stacks, "stack traces are slow"
        self.entry_dumps += collectives
        entries = {"entries": self.entries[-self.ring :]} if collectives else {}
        return pickle.dumps({"version": "2.10", "pg_status": self.status, **entries}, protocol=2)
