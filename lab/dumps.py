"""Flight Recorder dumps in the shape that PyTorch writes."""

import pickle

from nccl_exporter.outputs.citations import cite
from nccl_exporter.parsers.recorder import parse_dump
from nccl_exporter.postmortem.analysis import analyse
from nccl_exporter.state.job_log import JobLog

GLOO_CONFIG = {"": {"name": "", "desc": "", "ranks": "[]"}}


def entry(seq, done=True, *, group="0", index=None, title="nccl:all_reduce", p2p=0, size=256, time=1.8e9, **fields):
    return {
        "frames": [{"name": "all_reduce", "filename": "distributed_c10d.py", "line": 3245}],
        "record_id": seq,
        "pg_id": int(group != "0") if index is None else index,
        "process_group": (group, "undefined"),
        "collective_seq_id": seq,
        "p2p_seq_id": p2p,
        "op_id": seq,
        "profiling_name": title,
        "time_created_ns": int(time * 1e9),
        "input_sizes": [[size]],
        "input_dtypes": ["Float"],
        "state": "completed" if done and title.startswith("nccl") else "scheduled",
        "time_discovered_started_ns": None,
        "retired": done,
        "is_p2p": "send" in title or "recv" in title,
        **fields,
    }


def document(*entries, members=None, status=None, timed=False):
    config = {name: {"name": name, "desc": "", "ranks": str(ranks)} for name, ranks in (members or {}).items()}
    counters = {
        str(index): {"last_enqueued_collective": enqueued, "last_completed_collective": completed}
        for index, (enqueued, completed) in enumerate(status or ())
    }
    if timed:
        for each in entries:
            names = ("last_enqueued_collective", "last_started_collective", "last_completed_collective")
            counters[str(each["pg_id"])] = dict.fromkeys(
                names, each["p2p_seq_id" if each["is_p2p"] else "collective_seq_id"]
            )
    return {"version": "2.10", "pg_config": config or GLOO_CONFIG, "pg_status": counters, "entries": list(entries)}


def dump(rank, *entries, **options):
    return parse_dump(pickle.dumps(document(*entries, **options), 2), f"trace_rank_{rank}")


def verdict_on(dumps, log=None):
    return analyse(log or JobLog(), dumps).verdict


def citations_of(dumps, log=None):
    return cite(analyse(log or JobLog(), dumps))[1]
