import pytest

from lab.log_lines import GLOO_PEER_GONE, GLOO_TIMEOUT, INSPECTOR, OOM, REMOTE_ERROR, cpp, raised, read, scan
from nccl_exporter.events.logs import CollectiveTimed, Exit, Fault, Milestone, SeqNums, Timeout, Transport
from nccl_exporter.parsers.patterns import RULES
from nccl_exporter.verdict.postmortem import judge

WARN = "n1:41:52 [0] misc/socket.cc:49 NCCL WARN "
XID = "[ 912.5] NVRM: Xid (PCI:0000:9b:00): "

MESSAGES = {
    "collective_timeout": [
        "RuntimeError: DeepEP error: CPU recv timeout",
        GLOO_TIMEOUT,
        "[Rank 0] Watchdog caught collective operation timeout: WorkNC",
        "[Rank 1] To avoid data inconsistency, we are taking the entire process down.",
        "[PG 0 Rank 2] Received a global timeout from another rank and will start to dump the debug info.",
        "[PG 0 Rank 2] Received a global dump signal from rank 5, and will start to dump the debug info.",
        "Observed flight recorder dump signal from another rank via TCPStore.",
        "Terminating the process after attempting to dump debug info, due to collective timeout or exception.",
        "[TC][rank=1][name=0] Operation timed out after 600000 ms",
        "\t - [0] Timeout at collective: ALLREDUCE, #3",
        "RuntimeError: Rank 1 successfully reached monitoredBarrier, but received errors while waiting",
    ],
    "watchdog_hang": [
        "[PG 0 Rank 1] ProcessGroupNCCL's watchdog got stuck for 600 seconds without making progress",
        "[PG 0 Rank 1] Heartbeat monitor timed out! Process will be terminated after dumping debug info.",
        "Terminating the process after attempting to dump debug info, due to ProcessGroupNCCL watchdog hang.",
    ],
    "collective_mismatch": [
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate more than 1EB memory.",
        "RuntimeError: disagreement between rank0 and rank3: [1], [2]",
        "accelerate.utils.operations.DistributedOperationException: shapes differ",
        "RuntimeError: Detected mismatch between collectives on ranks. Rank 1 is running collective: CollectiveFingerPrint(",
        "RuntimeError: DDP expects same model across all ranks, but Rank 0 has 12 params",
        "  what():  [enforce fail at pair.cc:456] op.preamble.length <= op.nbytes. 256 vs 128",
        WARN + "Message truncated : received 1024 bytes instead of 256",
    ],
    "cuda_oom": [
        "Exception in thread Pinner:\n" + raised("RuntimeError: CUDA error: out of memory"),
        OOM,
        "RuntimeError: CUDA error: out of memory",
        "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "RuntimeError: cuda runtime error (2) : out of memory at THCStorage.cu:58",
        "RuntimeError: Triton Error [CUDA]: out of memory",
        "torch.OutOfMemoryError: HIP out of memory. Tried to allocate 1.00 GiB",
        "torch.OutOfMemoryError: Allocation on device",
        WARN + "Cuda failure 2 'out of memory'",
    ],
    "cuda_error": [
        "RuntimeError: No CUDA GPUs are available",
        "RuntimeError: Unexpected error from cudaGetDeviceCount(). Error 802",
        "RuntimeError: CUDA unknown error - check the environment",
        "RuntimeError: CUDA driver initialization failed",
        "RuntimeError: gemm.cu:4 in function gemm: cuBLAS Error: an internal operation failed",
        "Queue 0x7f aborting with error : HSA_STATUS_ERROR_EXCEPTION",
        "torch.AcceleratorError: CUDA error: an illegal memory access was encountered",
        "RuntimeError: cuDNN error: CUDNN_STATUS_EXECUTION_FAILED",
        "Indexing.cu:1289: indexSelect: block: [4,0,0], thread: [31,0,0] Assertion `srcIndex < size` failed.",
        "[W CUDAGuardImpl.h:115] Warning: CUDA warning: unspecified launch failure (function destroyEvent)",
        WARN + "Cuda failure 700 'an illegal memory access was encountered'",
        XID + "31, pid=7, name=python, Ch 00000018, MMU Fault",
    ],
    "gpu_fault": [
        "HW Exception by GPU node-2 (Agent handle: 0x5) reason :GPU Hang",
        "RuntimeError: CUDA error: uncorrectable ECC error encountered",
        "RuntimeError: CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error",
        XID + "79, pid='<unknown>', name=<unknown>, GPU has fallen off the bus.",
        "NVRM: Xid (0000:9b:00): 119, Timeout waiting for RPC from GSP",
        "nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 20034, Fatal, Link 62 LTSSM Fault Up",
    ],
    "host_oom": [
        "TERM_MEMLIMIT: job killed after reaching the limit",
        "Memory cgroup out of memory: Killed process 4121 (python) total-vm:9000kB",
        "oom-kill:constraint=CONSTRAINT_MEMCG,task=python,pid=4121,uid=0",
        "slurmstepd: error: Detected 1 oom_kill event in StepId=5.0. Some of the step tasks have been OOM Killed.",
        "srun: error: n1: task 0: Out Of Memory",
        "ray.exceptions.OutOfMemoryError: Task was killed due to the node running low on memory.",
        "RuntimeError: [enforce fail at alloc_cpu.cpp:117] DefaultCPUAllocator: can't allocate memory",
        "OSError: [Errno 12] Cannot allocate memory",
        raised("MemoryError"),
    ],
    "network_error": [
        "RuntimeError: [gloo/transport/tcp/pair.cc:378] Socket closed [192.0.2.4]:9",
        "horovod.common.exceptions.HorovodInternalError: shut down",
        REMOTE_ERROR,
        GLOO_PEER_GONE,
        WARN + "NET/IB : Got completion from peer 192.0.2.1<4242> with error 12, opcode 0, len 0, vendor err 129",
        WARN + "NET/IB: Got completion from peer 192.0.2.1<4242> with status=IBV_WC_RETRY_EXC_ERR(12) opcode=IBV_WC_SEND(0)",
        WARN + "NET/IB : mlx5_0:1 async fatal event on QP (0x7f): invalid request",
        WARN + "socketStartConnect: Connect to fe80::1%ib1<17943> failed : Software caused connection abort",
        WARN + "socketPollConnect: connect to 192.0.2.1<9> returned Connection refused, exceeded error retry count after 35 attempts",
        WARN + "socketProgress: Connection closed by remote peer n2<42830>",
        WARN + "Bootstrap : no socket interface found",
        WARN + "NET/OFI Request 0x7f completed with error. RC: 103. Error: 4126 (Unresponsive receiver)",
        "ncclSystemError: System call failed.\nLast error:\nsocketStartConnect: Connect to 192.0.2.1<9> failed : No route to host",
    ],
    "nccl_error": [
        WARN + "Bootstrap Root : mismatch in rank count from procs 8 : 4",
        WARN + "failed to open CUDA IPC handle : 1",
        WARN + "Failed to bind NVLink SHARP (NVLS) Multicast memory",
        WARN + "Error: network IB not found.",
        WARN + "[Proxy Service 1] Failed to execute operation Connect from rank 1, retcode 3",
        "RuntimeError: HCCL error in: ProcessGroupHCCL.cpp:64",
        "ray.exceptions.RayTaskError(DistBackendError): ray::Runner.run()",
        "RuntimeError: NCCL error in: ProcessGroupNCCL.cpp:825, unhandled system error, NCCL version 2.7.8",
        "RuntimeError: NCCL Error 1: unhandled cuda error",
        "ncclInvalidUsage: This usually reflects invalid usage of NCCL library.",
        "torch.distributed.DistBackendError: something that no table lists",
        WARN + "Error while creating shared memory segment /dev/shm/nccl-a1B2c3 (size 9637888)",
        WARN + "Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 17000",
        WARN + "Cuda failure 'CUDA driver version is insufficient for CUDA runtime version'",
    ],
    "rendezvous_failure": [
        "RuntimeError: [gloo/transport/tcp/pair.h:311] Connect timeout [none]",
        "RuntimeError: [enforce fail at device.cc:208] ss1.ss_family == ss2.ss_family. 2 vs 10",
        "RuntimeError: Connection refused",
        "[E socket.cpp:610] [c10d] The client socket has failed to connect to any network address of (n1, 29500).",
        "[E520 10:00:00.1 socket.cpp:1023] [c10d] The client socket has timed out after 60000ms while trying",
        "torch.distributed.DistStoreError: Timed out after 901 seconds waiting for clients. 1/2 clients joined.",
        "RuntimeError: Socket Timeout",
        "TimeoutError: The client socket has timed out after 900s while trying to connect to (n1, 29500).",
        "RuntimeError: The server socket has failed to listen on any local network address.",
        "torch.distributed.DistNetworkError: Failed to recv, got 0 bytes. Connection was likely closed.",
        "torch.distributed.elastic.rendezvous.api.RendezvousTimeoutError",
        "torch.distributed.elastic.rendezvous.api.RendezvousConnectionError: The connection to the C10d store has failed.",
        "RuntimeError: Stop_waiting response is expected",
        "RuntimeError: Timed out initializing process group in store based barrier on rank 3, for key: k",
        "RuntimeError: Gloo connectFullMesh failed with timed out connecting",
        '[rank7]:[W624 12:52:07.2 ProcessGroupNCCL.cpp:1659] Failed to check the "should dump" flag on TCPStore, with error: Broken pipe',
    ],
    "process_killed": [
        "python[7]: segfault at 8 ip 00007f sp 00007e error 4 in libtorch_cuda.so[7f+5c]",
        "double free or corruption (out)",
        "free(): invalid pointer",
        "=   KILLED BY SIGNAL: 9 (Killed)",
        "ray.exceptions.ActorUnavailableError: gone",
        "Killed",
        "run.sh: line 28:  8156 Killed                  python3 main.py",
        "Segmentation fault (core dumped)",
        "Fatal Python error: Bus error",
        "RuntimeError: DataLoader worker (pid(s) 12, 13) exited unexpectedly",
        "[ERROR] [launch.py:434:sigkill_handler] ['python', '--local_rank=7'] exits with return code = -9",
        "subprocess.CalledProcessError: Command '['python']' died with <Signals.SIGKILL: 9>.",
        "srun: error: n[1-2]: tasks 0-3: Segmentation fault (core dumped)",
        "(raylet) A worker died or was killed while executing a task by an unexpected system error.",
        "ray.exceptions.RayTaskError(ActorDiedError): ray::Runner.run()",
        "ERROR 05-20 10:00:00 [multiproc_executor.py:140] Worker proc VllmWorker-1 died unexpectedly, shutting down executor.",
        "command terminated with exit code 137",
    ],
    "terminated": [
        "WARNING:torch.distributed.elastic:Sending process 7 closing signal SIGHUP",
        "=>> PBS: job killed: walltime 61 exceeded limit 60",
        "TERM_RUNLIMIT: job killed after reaching the limit",
        "[rank: 0] Received SIGTERM: 15",
        "[exiting program after receiving SIGTERM.] datetime: now",
        "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-05-20T04:35:03 DUE TO PREEMPTION ***",
        "W0520 10:00:00.1 7 api.py:719] Received 15 death signal, shutting down workers",
        "torch.distributed.elastic.multiprocessing.api.SignalException: Process 7 got signal: 1",
        raised("KeyboardInterrupt"),
    ],
    "application_error": [
        raised("torch._dynamo.exc.BackendCompilerFailed: no compiler"),
        "Expected to have finished reduction in the prior iteration",
        "ValueError: too many values to unpack",
        raised("AssertionError"),
        raised("Exception: no shards"),
        raised("\x1b[1;35mKeyError\x1b[0m: \x1b[35m'label'\x1b[0m"),
        raised("torch._dynamo.exc.BackendCompilerFailed: x\nFileNotFoundError: cc"),
        "train.py: error: unrecognized arguments: --local-rank=1",
        "RuntimeError: DataLoader timed out after 60 seconds",
    ],
    "unknown": ["MPI_ABORT was invoked on rank 2", "RuntimeError: cancelled", raised("mylib.Unlucky: no usual ending"), "[INFO] [launch.py:131:sigkill_handler] Killing subprocess 250621"],
    "none": [
        "sshd[7]: segfault at 8 ip 00007f sp 00007e error 4 in libc.so.6[7f+5c]",
        "Download Failed: trying the mirror",
        "the helper exited with code 1",
        "Training completed.\n[rank: 0] Received SIGTERM: 15",
        WARN + "[Proxy Service 0] Failed to execute operation Close from rank 0, retcode 3",
        "Exception in thread Uploader:\n" + raised("ConnectionError: the dashboard is down"),
        "n1:41:52 [0] NCCL INFO Call to ibv_modify_qp failed with 110 Connection timed out",
        "[I520 10:00:00.1 ProcessGroupNCCL.cpp:1501] [PG 0 Rank 1] exiting (CUDA error: driver shutting down",
        "CUDA out of memory with 64 samples, retrying with 32",
        "val/MeanAbsoluteError: 0.25",
        "3 | mae | MeanAbsoluteError",
        "AttributeError: 'MessageFactory' object has no attribute 'GetPrototype'",
        raised("RuntimeError: No valid triton configs.", 0) + "Ignoring this choice.",
        "ERROR 05-20 10:00:00 utils.py:120] Worker VllmWorkerProcess pid 12 died, exit code: -15",
        WARN + "Failed to open libibverbs.so[.1]",
        WARN + "NET/IB : mlx5_0:1 Got async event : client reregistration",
        WARN + "NET/OFI aws-ofi-nccl initialization failed",
        "n1:41:52 [0] NCCL INFO socketStartConnect: connect to 192.0.2.1<9> returned Connection refused, retrying",
        "[W socket.cpp:601] [c10d] The client socket has failed to connect to [::]:29500 (errno: 97).",
        "[W506 00:43:56.2 TCPStore.cpp:125] [c10d] recvValue failed on SocketImpl(fd=3): Connection reset by peer",
        cpp(2) + "[PG ID 0 PG GUID 0 Rank 2] ProcessGroupNCCL preparing to dump debug info.",
        "[rank0]:[W520 13:41:40.6 ProcessGroupNCCL.cpp:1496] Warning: WARNING: destroy_process_group() was not called before program exit",
        "WARNING | trainer | OOM: Ran out of memory with exception: CUDA out of memory. Tried to allocate 2 GiB",
        '    if "CUDA out of memory" in str(error):',
        '[rank0]:     raise RuntimeError("NCCL error: " + text)',
        "    except ValueError:",
        "Could not load the fused kernels because of ImportError: no module named apex",
        "Mean Squared Error: 0.25",
        "frame #0: c10::Error::Error(c10::SourceLocation, std::string) + 0x57",
        "Exception ignored in: <function Pool.__del__ at 0x7f>\n" + raised("OSError: [Errno 9] Bad file descriptor"),
        "Exception ignored in: <f>\n" + raised("KeyError: 1") + "During handling of the above exception, another exception occurred:\n" + raised("OSError: 2"),
        'Traceback (most recent call last):\n  File "util.py", line 300, in _run_finalizers\nOSError: [Errno 16] Device or resource busy',
        '"OOMKilled": false,',
        "TORCH_NCCL_ASYNC_ERROR_HANDLING=1 TIMEOUT(ms): 600000",
        XID + "63, pid=1896, Row Remapper: New row marked for remapping",
        "Training completed.\n" + WARN + "socketProgress: Connection closed by remote peer n2<42830>",
    ],
}  # fmt: skip


@pytest.mark.parametrize(("cause", "line"), [(cause, line) for cause, lines in MESSAGES.items() for line in lines])
def test_message_alone_gives_its_cause(cause, line):
    verdict = judge(read(line), whole_job=True)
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
