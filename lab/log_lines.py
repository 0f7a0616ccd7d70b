"""Log lines in the shapes that PyTorch, NCCL and the launchers print, and shortcuts for reading them."""

import json

from nccl_exporter.parsers.pastes import mend_paste
from nccl_exporter.parsers.scanner import LogScanner
from nccl_exporter.state.job_log import JobLog

NOW = 1_780_000_000.0  # late May 2026
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 1 has a total capacity of 79.11 GiB"
GLOO_TIMEOUT = (
    "RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 6000ms for recv operation to complete"
)
GLOO_PEER_GONE = "RuntimeError: [gloo/transport/tcp/pair.cc:553] Connection closed by peer [192.0.2.4]:9964"
REMOTE_ERROR = "ncclRemoteError: A call failed possibly due to a network error or a remote process exiting prematurely."
LAUNCH = "W0520 09:00:00.100000 77 torch/distributed/run.py:874] Setting OMP_NUM_THREADS environment variable for each process to be 1"
INSPECTOR = (
    '{"header":{"id":"0x1f","rank":0,"n_ranks":4,"nnodes":2},"metadata":{"dump_timestamp_us":1772445605000000,'
    '"hostname":"n1","pid":7},"coll_perf":{"coll":"AllGather","coll_sn":9,"coll_msg_size_bytes":4096,'
    '"coll_exec_time_us":250,"coll_timing_source":"kernel_gpu","coll_algobw_gbs":2.0,"coll_busbw_gbs":1.5}}'
)


def cpp(rank, time=None):
    return f"[rank{rank}]:[E{f'520 {time}.123456789' if time else ''} ProcessGroupNCCL.cpp:616] "


def caught(group_rank, seq=100, op="ALLREDUCE", numel=64, elapsed=600031):
    return (
        f"[Rank {group_rank}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={seq}, OpType={op}, "
        f"NumelIn={numel}, NumelOut={numel}, Timeout(ms)=600000) ran for {elapsed} milliseconds before timing out.\n"
    )


def timeout(rank, seq=100, *, group="0(default_pg)", group_rank=None, time=None, **work):
    """All that one rank prints when it times out: the timeout three times, and its counters."""
    group_rank = rank if group_rank is None else group_rank
    bracket = f"[PG ID {int(not group.startswith('0'))} PG GUID {group} Rank {group_rank}]"
    first = caught(group_rank, seq, **work)
    again = f"{bracket} Process group watchdog thread terminated with exception: {first}"
    return (
        f"{cpp(rank, time)}{first}"
        f"{cpp(rank, time)}{bracket}  failure detected by watchdog at work sequence id: {seq} PG status: "
        f"last enqueued work: {seq + 2}, last completed work: {seq - 1}\n"
        f"{cpp(rank, time)}{again}"
        f"terminate called after throwing an instance of 'c10::DistBackendError'\n  what():  {again}"
    )


def timeouts(*ranks, **options):
    return "".join(timeout(rank, **options) for rank in ranks)


def dump_signal(rank, reporter, enqueued, completed):
    return (
        f"{cpp(rank)}[PG ID 0 PG GUID 0(default_pg) Rank {rank}] Received a dump signal due to a collective timeout "
        f"from  rank {reporter} and we will try our best to dump the debug info. Last enqueued NCCL work: {enqueued}, "
        f"last completed NCCL work: {completed}.This is most likely caused by incorrect usages of collectives\n"
    )


def raised(error, rank=None):
    prefix = "" if rank is None else f"[rank{rank}]: "
    lines = ["Traceback (most recent call last):", '  File "train.py", line 9, in <module>', "    main()", error]
    return "".join(f"{prefix}{line}\n" for line in lines)


def steps(first, last):
    return "".join(f"step {step} | loss {9 / (step + 1):.4f}\n" for step in range(first, last + 1))


def failed(local_rank, code, *, stopped=(), rank=None):
    """What torchrun prints when a worker dies. With `rank`, it gives up and adds its table."""
    text = "".join(
        f"WARNING:torch.distributed.elastic:Sending process {500 + n} closing signal SIGTERM\n" for n in stopped
    )
    text += f"ERROR:torch.distributed.elastic:failed (exitcode: {code}) local_rank: {local_rank} (pid: {500 + local_rank}) of binary: python\n"
    if rank is not None:
        text += raised("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ")
        text += f"Root Cause (first observed failure):\n[0]:\n  host      : n1\n  rank      : {rank} (local_rank: {local_rank})\n"
        text += f"  exitcode  : {code} (pid: {500 + local_rank})\n  error_file: <N/A>\n  traceback : To enable traceback see the docs\n"
    return text


def scan(text, *, paste=False, **options):
    data = text if isinstance(text, bytes) else text.encode()
    scanner = LogScanner(now=lambda: NOW, **{"count_lines": True, "exact": True, **options})
    return scanner.feed(mend_paste(data) if paste else data) + scanner.finish()


def read(text, file="job.log", log=None, at=None, **options):
    log = log or JobLog()
    for event in scan(text, **options):
        log.add(event, file, at)
    return log


def as_cri(text, size=16384, stamp="2026-05-20T10:00:00.5Z", stream="stderr"):
    records = []
    for line in text.encode().removesuffix(b"\n").split(b"\n"):
        for start in range(0, len(line) or 1, size):
            tag = "P" if start + size < len(line) else "F"
            records.append(f"{stamp} {stream} {tag} ".encode() + line[start : start + size] + b"\n")
    return b"".join(records)


def as_docker(text, size=16384):
    pieces = [
        line[start : start + size] for line in text.splitlines(keepends=True) for start in range(0, len(line), size)
    ]
    records = ({"log": piece, "stream": "stdout", "time": "2026-05-20T10:00:00.5Z"} for piece in pieces)
    return "".join(json.dumps(record, separators=(",", ":")) + "\n" for record in records).encode()


STORY = (
    LAUNCH + "\n" + steps(1, 3) + "\r 40%|████      | 4/10 [00:04<00:06,  1.00it/s]\r 50%|█████     | 5/10 [00:05<00:05,  1.00it/s]"
    + "\n{'loss': nan, 'epoch': 0.5}\n" + INSPECTOR + "\n\x1b[31m" + raised(OOM, 2) + "\x1b[0m" + timeouts(0, 1, 3, time="10:00:00")
    + dump_signal(2, 0, 99, 99) + failed(2, 1, stopped=(0, 1, 3), rank=2)
)  # fmt: skip
