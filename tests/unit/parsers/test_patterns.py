import pytest

from lab.log_lines import INSPECTOR, cpp, raised, read, scan
from lab.log_messages import MESSAGES
from nccl_exporter.events.logs import CollectiveTimed, Exit, Fault, Milestone, SeqNums, Timeout, Transport
from nccl_exporter.parsers.patterns import RULES
from nccl_exporter.postmortem.account import account_of_log


@pytest.mark.parametrize(("cause", "line"), [(cause, line) for cause, lines in MESSAGES.items() for line in lines])
def test_message_alone_gives_its_cause(cause, line):
    verdict = account_of_log(read(line), whole_job=True).verdict
    assert (verdict.cause, verdict.failed) == (cause, cause != "none")


def test_every_pattern_compiles_and_has_only_bounded_repeats():
    for rule in RULES:
        unbounded = rule.pattern.pattern.replace(rb"\s*$", b"").replace(rb"\+", b"")
        assert not any(repeat in unbounded for repeat in (b".*", b".+", b")*", b")+")), rule.literal


@pytest.mark.parametrize(
    ("work", "seq", "numel"),
    [
        ("OpType=BROADCAST, Timeout(ms)=60000", None, None),
        ("SeqNum=7, OpType=BROADCAST, Timeout(ms)=60000", 7, None),
        ("SeqNum=7, OpType=BROADCAST, TensorShape=[[4, 2]], Timeout(ms)=60000", 7, None),
        ("SeqNum=7, OpType=BROADCAST, NumelIn=8, NumelOut=8, Timeout(ms)=60000", 7, 8),
        ("SeqNum=7, OpType=BROADCAST, NumelIn=18446744073709551615, NumelOut=1, Timeout(ms)=60000", 7, None),
    ],
)
@pytest.mark.parametrize(
    "shape",
    [
        "Watchdog caught collective operation timeout: WorkNCCL({}) ran for 60010 ms",
        "Work WorkNCCL({}) timed out in blocking wait.",
    ],
)
def test_timeout_wordings(work, seq, numel, shape):
    (event,) = scan("[Rank 3] " + shape.format(work))
    assert isinstance(event, Timeout)
    assert (event.group_rank, event.seq, event.op, event.timeout_ms, event.numel) == (3, seq, "BROADCAST", 60000, numel)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Timeout at NCCL work: 8, last enqueued NCCL work: 9, last completed NCCL work: 7.", (9, 7)),
        ("Exception (either an error or timeout) detected by watchdog at work: 8, last enqueued NCCL work: 9, last completed NCCL work: 7.", (9, 7)),
        (" failure detected by watchdog at work sequence id: 8 PG status: last enqueued work: 9, last started work: 8 (ALLREDUCE), last completed work: 7", (9, 7)),
        ("NCCL Work update periodically: last enqueued NCCL work: 9, last completed NCCL work: 7.", (9, 7)),
        ("Received a dump signal from this local rank and will start to dump the debug info. Last enqueued NCCL work: 9, last completed NCCL work: 7.", (9, 7)),
        ("Timeout at NCCL work: 1, last enqueued NCCL work: 1, last completed NCCL work: -1.", (1, None)),
        ("Timeout at NCCL work: 1, last enqueued NCCL work: 1, last completed NCCL work: 18446744073709551615.", (1, None)),
        ("Timeout at NCCL work: 1, last enqueued NCCL work: 1, last completed NCCL work: 94127760358512.", (1, None)),
    ],
)  # fmt: skip
def test_counter_wordings(text, expected):
    event = scan(f"{cpp(9)}[PG ID 2 PG GUID 5(tp) Rank 1] {text}")[-1]
    assert isinstance(event, SeqNums)
    assert (event.rank, event.group, event.group_rank, event.last_enqueued, event.last_completed) == (
        9,
        "5",
        1,
        *expected,
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("failed (exitcode: -6) local_rank: 1 (pid: 7) of binary: python", (None, 1, -6)),
        ("  rank      : 9 (local_rank: 1)\n  exitcode  : -9 (pid: 7)  (SIGKILL)", (9, 1, -9)),
        ("rank : 9 (local_rank: 1)\nexitcode : 1 (pid: 7)", (9, 1, 1)),
        (
            "torch.multiprocessing.spawn.ProcessExitedException: process 2 terminated with signal SIGSEGV",
            (None, 2, -11),
        ),
        ("[rank: 3] Child process with PID 7 terminated with code -9. Forcefully terminating", (3, None, -9)),
        ("mpirun noticed that process rank 5 with PID 0 on node n1 exited on signal 9 (Killed).", (5, None, -9)),
        ("srun: error: n1: task 3: Exited with exit code 2", (None, None, 2)),
    ],
)
def test_exit_wordings(text, expected):
    (event,) = scan(text)
    assert isinstance(event, Exit)
    assert (event.rank, event.local_rank, event.code) == expected


@pytest.mark.parametrize(
    ("name", "kind"), [("IB", "ib"), ("Socket", "socket"), ("AWS Libfabric", "efa"), ("FasTrak", "other")]
)
def test_transport(name, kind):
    assert scan(f"n1:4:5 [0] NCCL INFO Using network {name}") == [Transport(line=1, name=kind)]


def test_communicator_bounds_the_world_size():
    (event,) = scan("n1:4:5 [0] NCCL INFO comm 0x5 rank 0 nranks 16 cudaDev 0 busId 18000 - Init COMPLETE")
    assert isinstance(event, Milestone)
    assert event.world_size == 16


@pytest.mark.parametrize(
    "line", [INSPECTOR, INSPECTOR.replace("coll", "p2p"), INSPECTOR[:-2] + ',"trace":"' + "x" * 3000 + '"}}']
)
def test_inspector_record(line):
    (event,) = scan(line)
    assert isinstance(event, CollectiveTimed)
    assert (event.op, event.size_bytes, event.seconds, event.bus_bytes_per_second, event.time) == (
        "all_gather",
        4096,
        250e-6,
        1.5e9,
        1772445605,
    )


@pytest.mark.parametrize(
    "line",
    [
        INSPECTOR[:-9],
        INSPECTOR.replace(":250", ":-1"),
        INSPECTOR.replace("coll_perf", "other"),
        '{"header":' + "[" * 9000,
    ],
)
def test_bad_inspector_record_is_ignored(line):
    assert scan(line) == []


def test_summary_holds_no_text_from_the_job():
    events = scan(raised("ValueError: token hunter2") + "RuntimeError: CUDA error: <b>hunter2</b>\n")
    assert [event.summary for event in events if isinstance(event, Fault)][1:] == [
        "raised ValueError",
        "raised RuntimeError",
    ]
