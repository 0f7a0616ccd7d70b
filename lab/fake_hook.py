"""Just enough of torch.distributed for the probe, with a recorder that behaves as torch 2.16's FlightRecorderHook does."""

import pickle
from types import SimpleNamespace

from lab.fake_torch import FakeNccl, ProcessGroupNCCL


class HookedGroup(ProcessGroupNCCL):
    """It serves as both the group and its backend."""

    def __init__(self, backend, index, rank, size):
        super().__init__(index, rank, size)
        self.index, self.name = vars(self).pop("uid"), lambda: backend
        self.calls = self.captured = 0
        self.error = "SUCCESS"

    def _get_sequence_number_for_group(self):
        if self.name() == "nccl-lazy":
            raise RuntimeError("Backend nccl-lazy does not yet support sequence numbers")
        return self.collectives + self.captured + self.transfers * (self.name() == "gloo")

    def get_error(self):
        return SimpleNamespace(name=self.error)


class FakeHook(FakeNccl):
    def __init__(self, backend="nccl2", **options):
        self.backend, self.config = backend, {}
        super().__init__(version="2.16.0+cu132", **options)
        self.torch._C._distributed_c10d = SimpleNamespace(_dump_fr_trace=self.dump)

    def new_group(self, name, ranks):
        ranks, world = list(ranks), self.c10d._world
        group = self.groups[name] = HookedGroup(self.backend, self._next_id, ranks.index(self.rank), len(ranks))
        world.pg_names[group], world.pg_map[group] = name, (self.backend.replace("nccl2", "nccl"), None)
        world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
        vars(world).setdefault("pg_flight_recorder_hooks", {})[group] = object()
        self.config[name] = {"name": name, "desc": "undefined", "ranks": str(ranks)}
        self._next_id += 1
        return group

    def call(self, title="all_reduce", group="0", callers=()):
        """Returns its entry, for `complete`. `callers` are the functions that made the call, innermost first."""
        own, is_p2p = self.groups[group], title.startswith(("send", "recv"))
        own.transfers += is_p2p
        own.collectives += not is_p2p
        entry = {
            "record_id": self._next_record,
            "pg_id": own.index,
            "process_group": (group, "undefined"),
            "collective_seq_id": own.collectives,
            "p2p_seq_id": own.transfers,
            "op_id": own.calls,
            "is_p2p": is_p2p,
            "profiling_name": f"{self.backend}:{title}",
            "input_sizes": [] if title.startswith("recv") else [[1024]],
            "input_dtypes": [] if title.startswith("recv") else ["Float"],
            "time_created_ns": 10**18,
            "state": "scheduled",
            "retired": False,
            "timeout_ms": 600_000,
            "callers": [{"filename": _file_of(name), "name": name, "line": 7} for name in callers],
        }
        self.entries.append(entry)
        del self.entries[: -self.ring]
        names = ("last_enqueued_collective", "last_started_collective", "last_completed_collective")
        self.status.setdefault(str(own.index), dict.fromkeys(names, -1))["last_enqueued_collective"] = own.calls
        own.calls, self._next_record = own.calls + 1, self._next_record + 1
        return entry

    def complete(self, entry, **fields):
        entry.update(state="completed", retired=True, **fields)
        counters = self.status[str(entry["pg_id"])]
        counters["last_completed_collective"] = max(entry["op_id"], counters["last_completed_collective"])

    def run(self, count, *call, **options):
        for _ in range(count):
            self.complete(self.call(*call, **options))

    def capture(self, count, group="0"):
        """Collectives in a CUDA graph, which the hook passes over."""
        self.groups[group].captured += count
        self.groups[group].calls += count

    def dump(self, collectives=True, stacks=True, only_active=False, backend="gloo"):
        if backend != self.backend:
            return pickle.dumps({"version": "2.10", "pg_config": {}, "pg_status": {}, "entries": []})
        document = {"version": "2.10", "pg_config": self.config, "pg_status": self.status}
        if collectives:
            self.entry_dumps.append(only_active)
            chosen = [each for each in self.entries if not (only_active and each["retired"])]
            document["entries"] = [{**each, "frames": each["callers"]} if stacks else each for each in chosen]
        return pickle.dumps(document, protocol=2)


def _file_of(function):
    is_torchs = function in ("send", "recv", "isend", "irecv", "batch_isend_irecv", "all_reduce")
    return "/site-packages/torch/distributed/distributed_c10d.py" if is_torchs else "/app/train.py"
