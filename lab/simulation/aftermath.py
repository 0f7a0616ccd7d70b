"""What a stalled simulated job leaves behind once its watchdogs fire: recorder dumps, and each node's log."""

from hashlib import sha1

from lab import log_lines
from lab.dumps import dump, entry
from lab.simulation.schedule import SHAPE

_LOGGED_OPS = {"all_gather": "_ALLGATHER_BASE", "reduce_scatter": "_REDUCE_SCATTER_BASE", "all_to_all": "ALLTOALL_BASE"}


def _torch_name(group):
    return group if group == "0" else sha1(group.encode()).hexdigest()


def _survivors(job):
    return [worker for worker in job.workers if worker.ends > job.now and worker.doing != "stopped"]


def dumps_of(job):
    """By rank. A dead or stopped rank writes none."""
    return {worker.rank: _dump(job, worker.rank) for worker in _survivors(job)}


def _dump(job, rank):
    position, groups = job.frozen[rank], sorted(job.schedule.groups[rank])
    entries = []
    for index, name in enumerate(groups):
        done, where = job.done_before(name) + position.completed[name], {"group": _torch_name(name), "index": index}
        entries += [entry(done, **where)] * bool(done)
        for seq in range(done, job.done_before(name) + position.enqueued[name]):
            entries.append(entry(seq + 1, False, **where, **_call(job, position.pending.get(name), seq - done)))
    transfers = [op for op in position.pending.values() if op.peer is not None]
    for number, op in enumerate(transfers, 1):
        title = f"nccl:{op.op} {rank}{'->' if op.op == 'send' else '<-'}{op.peer}"
        entries.append(
            entry(job.done_before("0") + position.enqueued["0"], False, title=title, p2p=number, **_state(job, op))
        )
    members = {_torch_name(name): list(job.schedule.members[name]) for name in groups}
    return dump(rank, *entries, members=members, timed=job.timed)


def _state(job, op):
    return {"state": "started" if job.timed and op.started else "scheduled"}


def _call(job, op, place):
    """Only the oldest call of a group is known. The others repeat it."""
    if op is None or op.op == "unknown":
        return {}
    size, dtype = (op.shape or SHAPE).split()
    fields = {
        "title": f"nccl:{op.op}",
        "size": int(size),
        "input_dtypes": [dtype],
        "record_id": 1000 * place + op.order,
    }
    return fields if place else fields | _state(job, op)


def logs_of(job):
    """By node. Each waiting rank times out in its oldest operation, and the others answer the call for dumps."""
    start = f"NCCL INFO comm 0x5 rank 0 nranks {len(job.workers)} cudaDev 0 busId 1 - Init COMPLETE\n"
    logs = {worker.node.name: start for worker in job.workers}
    for worker in sorted(job.workers, key=lambda worker: worker.ends):
        if worker.ends <= job.now:
            logs[worker.node.name] += log_lines.failed(worker.local_rank, worker.exit_code, rank=worker.rank)
    reporter = next((worker.rank for worker in _survivors(job) if job.frozen[worker.rank].pending), None)
    for worker in _survivors(job) if reporter is not None else ():
        rank, position = worker.rank, job.frozen[worker.rank]
        op = next(iter(position.pending.values()), None)
        if op is None:
            text = log_lines.dump_signal(
                rank,
                reporter,
                *(job.done_before("0") + count["0"] for count in (position.enqueued, position.completed)),
            )
        elif op.op == "unknown":
            text = ""  # Its watchdog is blocked.
        elif op.group is None:
            text = log_lines.timeout(rank, 1000 + 7 * rank, op=op.op.upper())
        else:
            place = job.schedule.members[op.group].index(rank)
            name = _LOGGED_OPS.get(op.op, op.op.replace("_", "").upper())
            group = "0(default_pg)" if op.group == "0" else f"{_torch_name(op.group)}(mesh)"
            text = log_lines.timeout(
                rank,
                job.done_before(op.group) + op.seq,
                op=name,
                group=group,
                group_rank=place,
                numel=int((op.shape or SHAPE).split()[0]),
            )
        logs[worker.node.name] += text
    return logs
