"""Seeded training logs of four kinds. Each holds watchdog timeouts, all different, so that readers can be compared."""

import itertools
import random
from collections.abc import Iterator
from pathlib import Path

_LIBRARY = "/opt/conda/lib/python3.10/site-packages/torch/lib/libtorch_cuda.so"
_SYMBOLS = (
    "c10::Error::Error(c10::SourceLocation, std::string)",
    "c10d::ProcessGroupNCCL::watchdogHandler()",
    "c10d::ProcessGroupNCCL::WorkNCCL::checkTimeout(std::optional<std::chrono::duration<long, std::ratio<1l> > >)",
    "c10d::ProcessGroupNCCL::ncclCommWatchdog()",
    "<unknown function>",
    "clone",
)
_ERRORS = (
    "gpu-node-017:4100:4300 [0] transport/net_ib.cc:1698 NCCL WARN NET/IB : Got completion from peer 192.0.2.7<4242> "
    "with error 12, opcode 0, len 0, vendor err 129 (Recv)",
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.",
    "RuntimeError: CUDA error: uncorrectable ECC error encountered",
    "ncclRemoteError: A call failed possibly due to a network error or a remote process exiting prematurely.",
    "Traceback (most recent call last):",
    "  exitcode  : -6 (pid: 4100)",
)
_RECORDS_PER_FAILURE = 20_000
_CRI_RECORD_BYTES = 16384


def _pointer(rng: random.Random) -> str:
    return f"0x7f{rng.getrandbits(40):010x}"


def _frame(rng: random.Random, depth: int) -> str:
    return f"frame #{depth}: {rng.choice(_SYMBOLS)} + 0x{rng.getrandbits(9):x} ({_pointer(rng)} in {_LIBRARY})\n"


def _failure(rng: random.Random, seq: int) -> str:
    rank = rng.randrange(8)
    prefix = f"[rank{rank}]:[E ProcessGroupNCCL.cpp:563] "
    return (
        f"{prefix}[Rank {rank}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={seq}, "
        "OpType=ALLREDUCE, NumelIn=576156928, NumelOut=576156928, Timeout(ms)=600000) ran for 600052 milliseconds "
        f"before timing out.\n{prefix}[PG 1 Rank {rank}] Timeout at NCCL work: {seq}, "
        f"last enqueued NCCL work: {seq + 16}, last completed NCCL work: {seq - 1}.\n"
        f"{prefix}[Rank {rank}] To avoid data inconsistency, we are taking the entire process down.\n"
        f"{''.join(_frame(rng, depth) for depth in range(7))}{rng.choice(_ERRORS)}\n"
    )


def _nccl_info(rng: random.Random) -> str:
    rank, channel = rng.randrange(8), rng.randrange(24)
    peer = (rank + 1) % 8
    messages = (
        f"Channel {channel:02d}/0 : {rank}[{rank}] -> {peer}[{peer}] via P2P/CUMEM",
        f"Channel {channel:02d}/0 : {rank + 8}[{rank}] -> {rank}[{rank}] [receive] via NET/IB/{rank}/GDRDMA",
        "Trees " + " ".join(f"[{tree}] {rank + 1}/-1/-1->{rank}->{rank - 1}" for tree in range(8)),
        "Connected all rings",
    )
    return f"gpu-node-017:{4100 + rank}:{4300 + rank} [{rank}] NCCL INFO {rng.choices(messages, (55, 25, 10, 10))[0]}\n"


def _mixed(rng: random.Random) -> Iterator[str]:
    """30% tqdm, 15% Megatron, 10% Hugging Face, 33% NCCL INFO, 4% C++ frames and 8% other lines."""
    for step in itertools.count(1):
        kind = rng.random()
        if step % _RECORDS_PER_FAILURE == 1:
            yield _failure(rng, step)
        elif kind < 0.30:
            bar = f"\r 40%|████      | {step}/90000000 [1:03:01<9:25:06, {rng.uniform(1, 3):5.2f}s/it]"
            yield bar + "\n" * (rng.random() < 0.8)
        elif kind < 0.45:
            yield (
                f" [2026-01-01 00:00:00] iteration {step:8d}/90000000 | consumed samples: {step * 512:12d} | "
                f"elapsed time per iteration (ms): {rng.uniform(900, 1100):.1f} | throughput per GPU (TFLOP/s/GPU): "
                f"{rng.uniform(380, 420):.1f} | learning rate: 3.000000E-04 | global batch size:   512 | "
                f"lm loss: {rng.uniform(1, 3):.6E} | loss scale: 1.0 | grad norm: {rng.random():.3f} | "
                "number of skipped iterations:   0 | number of nan iterations:   0 |\n"
            )
        elif kind < 0.55:
            values = {"grad_norm": rng.random(), "learning_rate": rng.random() * 1e-5, "epoch": 0.42}
            yield f"{ {'loss': round(rng.uniform(1, 3), 4), **values} }\n"
        elif kind < 0.88:
            yield _nccl_info(rng)
        elif kind < 0.92:
            yield _frame(rng, rng.randrange(8))
        else:
            yield f"[2026-01-01 00:00:00,123] [INFO] [loader.py:96] opened /data/part-{rng.randrange(99999):05d}.bin\n"


def _collectives(rng: random.Random) -> Iterator[str]:
    """What NCCL_DEBUG_SUBSYS=COLL prints: a line for each collective on each of 8 ranks."""
    communicator = _pointer(rng)
    for count in itertools.count(1):
        if count % (_RECORDS_PER_FAILURE // 8) == 1:
            yield _failure(rng, count)
        op, size = rng.choice(("AllReduce", "AllGather", "ReduceScatter", "Broadcast")), 1024 << rng.randrange(12)
        for rank in range(8):
            yield (
                f"host:{rank + 1}:{rank + 101} [{rank}] NCCL INFO {op}: opCount {count:x} sendbuff {_pointer(rng)} "
                f"recvbuff {_pointer(rng)} count {size} datatype 7 op 0 root 0 comm {communicator} [nranks=8] "
                f"stream {communicator}\n"
            )


def _cri(rng: random.Random) -> Iterator[bytes]:
    """The mixed log as a container runtime writes it."""
    rest = b""
    for number, record in enumerate(_mixed(rng)):
        *lines, rest = (rest + record.encode()).split(b"\n")
        stamp = b"2026-01-01T00:%02d:%02d.%09dZ stderr" % (number // 60000 % 60, number // 1000 % 60, number % 1000)
        for line in lines:
            for start in range(0, len(line), _CRI_RECORD_BYTES):
                end = start + _CRI_RECORD_BYTES
                yield b"%s %s %s\n" % (stamp, b"P" if end < len(line) else b"F", line[start:end])


KINDS = {
    "mixed": lambda rng: map(str.encode, _mixed(rng)),
    "cri": _cri,
    "collectives": lambda rng: map(str.encode, _collectives(rng)),
    "errors": lambda rng: (_failure(rng, seq).encode() for seq in itertools.count(1)),
}


def write_log(path: Path, kind: str, size: int, seed: int) -> None:
    with path.open("wb") as file:
        for record in KINDS[kind](random.Random(seed)):
            size -= file.write(record)
            if size <= 0 and record.endswith(b"\n"):
                return
