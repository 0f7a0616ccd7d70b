"""Short logs of whole failures. Each has its text, its cause and its suspects."""

from lab.log_lines import (
    GLOO_PEER_GONE,
    GLOO_TIMEOUT,
    LAUNCH,
    OOM,
    REMOTE_ERROR,
    caught,
    cpp,
    dump_signal,
    failed,
    raised,
    steps,
    timeout,
    timeouts,
)

TIMEOUT, MISMATCH, APP, KILLED = "collective_timeout", "collective_mismatch", "application_error", "process_killed"
BUG = "IndexError: list index out of range"
ILLEGAL = "RuntimeError: CUDA error: an illegal memory access was encountered"
CANCELLED = "slurmstepd: error: *** STEP 7.0 ON n1 CANCELLED AT 2026-05-20T10:00:00 ***\n"
LINK_DOWN = "NCCL WARN NET/IB : Got completion from peer 192.0.2.1<4> with error 12, opcode 0\n"
NO_ID = (
    "RuntimeError: [{}] is setting up NCCL communicator and retreiving ncclUniqueId from [0] via c10d key-value store "
    "by key '0', but store->get('0') got error: {}"
)
IN_COLLECTIVE = '  File "torch/distributed/distributed_c10d.py", line 9, in gather\n[rank1]: EOFError: no input'
ASSERTION = "Loss.cu:9: kernel: block: [0,0,0], thread: [3,0,0] Assertion `t < n` failed.\n"
TRAP = "RuntimeError: CUDA error: unspecified launch failure"
BAD_ACCESS = "Memory access fault by GPU node-5 (Agent handle: 0x1) on address 0x2. Reason: Unknown.\n"
NO_MODULE = raised("ModuleNotFoundError: No module named 'quota'")
NO_PEER = "RuntimeError: CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error"
NO_EFA = "n1:4:5 [0] init:88 NCCL WARN NET/OFI Unable to find a protocol that worked.  Failing initialization.\n"
IN_CHECKPOINT = '  File "/env/torch/distributed/checkpoint/filesystem.py", line 9, in write\n'
GROUP_OF_8 = "Started training worker group of size 8: \n"
BY_RAY_TRAIN = raised("ray.train.WorkerGroupError: Training failed due to worker errors:") + "[Rank {}\n"
SERVES = "INFO [loggers.py:9] Engine 000: Avg generation throughput: 88.1 tokens/s\n"
TOLD_TO_STOP = "INFO [launcher.py:9] [shutdown] API server: shutdown triggered\n"
ENGINE_DEAD = raised("vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue.")
EVICTION = "(autoscaler +9m) Instance i-1 (node IP: 192.0.2.7) will be terminated soon (reason: spot-preemption).\n"
XID_45 = "NVRM: Xid (PCI:0000:9a:00): 45, pid=5, name=python, Ch 00000009{}\n"


def saving(failed_ranks, printer, error="OSError: [Errno 122] Disk quota exceeded"):
    """What each rank of a distributed checkpoint prints when some have failed."""
    relayed = "".join(
        f"Traceback (most recent call last): (RANK {rank})\n{IN_CHECKPOINT}{error}\n" for rank in failed_ranks
    )
    listed = f"api.CheckpointException: CheckpointException ranks:dict_keys({list(failed_ranks)})"
    return raised(listed, printer) + "".join(f"[rank{printer}]: {line}\n" for line in relayed.splitlines())


def titan(local_rank, text):
    return "".join(f"[rank{local_rank}]:{line}\n" for line in text.splitlines())


def graded(sample):
    lines = (
        "Traceback (most recent call last):",
        '  File "judge.py", line 4, in score',
        f"ValueError: no answer in sample {sample}",
    )
    return "".join(f"(Judge pid=81) {line}\n" for line in lines)


def worker_died(rank, engine=0):
    return f"(EngineCore_DP{engine} pid=7) ERROR Worker proc VllmWorker-{rank} died unexpectedly, shutting down executor.\n"


def no_signal(rank, peer):
    return f"[FATAL] CUDASymmetricMemory::barrier: rank {rank} failed to receive signal from rank {peer} on channel 0\n"


def labelled(task, text):
    return "".join(f"{task:2}: {line}\n" for line in text.splitlines())


def world(size):
    return f"NCCL INFO comm 0x5 rank 0 nranks {size} cudaDev 0 busId 1 - Init COMPLETE\n"


def differs(rank, other):
    text = f"Rank {rank} is running collective: CollectiveFingerPrint(A), but Rank {other} is running collective: B"
    return raised(f"RuntimeError: Detected mismatch between collectives on ranks. {text}", rank)


def subgroup(*ranks, first, stride):
    return "".join(timeout(rank, group="7(dp)", group_rank=(rank - first) // stride) for rank in ranks)


STORIES = {
    "a kernel that waited is a victim": ("DeepEP timeout for combine receivers, rank 1, responsible_channel = 2\n" + raised(TRAP, 1), TIMEOUT, ()),
    "its line may come after its error": (raised(TRAP, 1) + "DeepEP dispatch NVL receiver timeout, channel: 1\n", TIMEOUT, ()),
    "a kernel names its peer": (no_signal(0, 3) + no_signal(1, 3) + raised(TRAP, 0) + raised(TRAP, 1), TIMEOUT, (3,)),
    "kernels name each other": (no_signal(0, 1) + no_signal(1, 0) + raised(TRAP, 0), TIMEOUT, ()),
    "a kernel counts within its group": (no_signal(0, 3) + raised(TRAP, 8), TIMEOUT, ()),
    "a kernel's warning counts once it traps": ("Warning: DeepEP timeout for combine receive, rank 1, local_expert_idx 0, src_rank 3\n" + raised(TRAP, 1), TIMEOUT, (3,)),
    "an all-to-all names its peer": ("dispatch: ---Rank 0 timed out waiting for completion flag from rank 2\n" + raised(TRAP, 0), TIMEOUT, (2,)),
    "the kernel waited for a rank that had failed": (raised(ILLEGAL, 3) + no_signal(0, 3) + raised(TRAP, 0), "cuda_error", (3,)),
    "a fault on the end of a step's line": ("[rank0]: step 9 loss 1.5" + BAD_ACCESS + failed(2, -6, stopped=(0, 1, 3), rank=2), "cuda_error", (2,)),
    "two GPUs fault and the launcher says who died": (world(8) + BAD_ACCESS * 2 + failed(4, -6, stopped=(0, 1, 2, 3, 5, 6, 7), rank=4), "cuda_error", (4,)),
    "every GPU faults": (BAD_ACCESS * 4 + failed(1, -6, stopped=(0, 2, 3), rank=1), "cuda_error", ()),
    "most ranks run out of memory": ("".join(raised(OOM, rank) for rank in (0, 1, 3)), "cuda_oom", ()),
    "only one rank's output is shown": (raised(BUG, 0) + failed(0, 1, rank=0) + failed(1, 1, rank=1), APP, ()),
    "a prolog's traceback, then a rank's": (NO_MODULE + raised(BUG, 2) + timeouts(0, 1, 3), APP, (2,)),
    "a prolog's traceback, then a hang": (NO_MODULE + timeouts(0, 1, 3), TIMEOUT, (2,)),
    "a prolog has no task's label": (raised("OSError: quota") + labelled(0, CANCELLED), "terminated", ()),
    "a task's own traceback is the job's": (labelled(1, NO_MODULE) + labelled(0, CANCELLED), APP, ()),
    "a step of the script before the job": ("srun: error: n1: task 0: Exited with exit code 1\n" + world(4) + steps(1, 3), "none", ()),
    "a store's warnings, then a time limit": ('[rank1]:[W a.cpp:1] Failed to check the "should dump" flag on TCPStore\n' + CANCELLED, "terminated", ()),
    "an earlier run had more ranks": (world(4) + raised(BUG, 3) + failed(3, 1, rank=3) + LAUNCH + "\n" + timeouts(0, 1, 2), TIMEOUT, ()),
    "one rank is missing": (timeouts(0, 1, 3), TIMEOUT, (2,)),
    "nobody is missing": (timeouts(0, 1, 2, 3), TIMEOUT, ()),
    "the last rank is missing from a known world": (world(4) + timeouts(0, 1, 2), TIMEOUT, (3,)),
    "the launcher shows one more worker": (timeouts(0, 1, 2) + failed(1, -6, stopped=(0, 2, 3), rank=1), TIMEOUT, (3,)),
    "the other of two ranks": (world(2) + timeout(0), TIMEOUT, (1,)),
    "one timeout says little": (timeout(1), TIMEOUT, ()),
    "too many are missing": (timeouts(0, 3), TIMEOUT, ()),
    "one node's log": (world(16) + timeouts(*range(8, 16)), TIMEOUT, ()),
    "one node's log with a gap": (timeouts(8, 9, 10, 12, 13, 14, 15), TIMEOUT, (11,)),
    "an excerpt": (timeouts(4, 6), TIMEOUT, ()),
    "a whole node is missing": (timeouts(*range(8), *range(16, 64)), TIMEOUT, ()),
    "ray hid the repeats": (timeouts(0, 1, 3) + "[repeated 2x across cluster]\n", TIMEOUT, ()),
    "the missing rank waits in another group": (timeouts(0, 1, 3) + timeout(2, 7, group="4(tp)", group_rank=0), TIMEOUT, ()),
    "a gap in a subgroup is a global rank": (subgroup(1, 9, 25, first=1, stride=8), TIMEOUT, (17,)),
    "a whole subgroup": (subgroup(4, 5, 6, 7, first=4, stride=1), TIMEOUT, ()),
    "old lines with no prefix": (caught(1) + caught(2) + caught(3), TIMEOUT, (0,)),
    "sends have no common count": (timeouts(0, 1, 3, op="SEND"), TIMEOUT, ()),
    "counters show who is behind": (timeout(0) + dump_signal(1, 0, 100, 99) + dump_signal(2, 0, 99, 99), TIMEOUT, (2,)),
    "a signal shows that a silent rank waits": (timeouts(0, 1, 3) + dump_signal(2, 0, 100, 99), TIMEOUT, ()),
    "the signal's sender is no culprit": (dump_signal(1, 2, -1, -1), TIMEOUT, ()),
    "one rank is ahead of all": (timeout(0) + "".join(dump_signal(rank, 0, 99, 99) for rank in (1, 2, 3)), TIMEOUT, ()),
    "a rank left early": ("[rank0]:[W a.cpp:1] destroy_process_group() was not called before program exit\n" + timeout(1), TIMEOUT, (0,)),
    "a desync report": (caught(0) + "\t  [2, 3] finished collective #2, but didn't join collective #3\n", TIMEOUT, (2, 3)),
    "a monitored barrier": (raised("RuntimeError: [Rank 0]: Ranks 2 failed to pass monitoredBarrier in 9 ms", 0), TIMEOUT, (2,)),
    "gloo's victims print two things": (raised(GLOO_PEER_GONE, 1) + raised(GLOO_TIMEOUT, 0) + raised(GLOO_PEER_GONE, 3), TIMEOUT, (2,)),
    "one rank calls another collective": (timeouts(0, 1, 3) + timeout(2, op="BROADCAST"), MISMATCH, (2,)),
    "two ranks differ in size": (timeout(0) + timeout(1, numel=65), MISMATCH, ()),
    "all-to-all may differ in size": (timeout(0, op="ALLTOALL_BASE") + timeout(1, op="ALLTOALL_BASE", numel=65), TIMEOUT, ()),
    "sibling groups may differ in size": (timeout(0, group="1(tp)") + timeout(3, group="2(tp)", group_rank=1, numel=9), TIMEOUT, ()),
    "fingerprints outvote a rank": (differs(0, 2) + differs(1, 2) + differs(2, 0), MISMATCH, (2,)),
    "two fingerprints are a draw": (differs(0, 1) + differs(1, 0), MISMATCH, ()),
    "an OOM beats the timeouts that follow": (raised(OOM, 2) + timeouts(0, 1, 3) + failed(0, -6, rank=0), "cuda_oom", (2,)),
    "an OOM printed late still does": (timeouts(0, 1, 3) + raised(OOM, 2), "cuda_oom", (2,)),
    "an error after the timeout is a consequence": (timeouts(0, 1, 3) + raised(ILLEGAL, 1) + raised(BUG, 3), TIMEOUT, (2,)),
    "a bug beats lost peers": (raised(GLOO_PEER_GONE, 0) + raised(BUG, 1) + failed(0, 1, rank=0), APP, (1,)),
    "a bug on every rank is nobody's": (raised(BUG, 0) + raised(BUG, 1), APP, ()),
    "a wrapper's exception is an echo": (REMOTE_ERROR + "\n" + raised("RuntimeError: engine failed"), "network_error", ()),
    "an unprefixed error belongs to the one that died": (raised(OOM) + failed(1, 1, stopped=(0,), rank=9), "cuda_oom", (9,)),
    "but not if several printed it": (raised(BUG) * 2 + failed(1, 1), APP, ()),
    "spawn names the process": ("-- Process 2 terminated with the following error:\n" + raised(OOM), "cuda_oom", (2,)),
    "sglang prefixes only the first line": ("[2026-05-20 10:00:00 TP3] Scheduler hit an exception: " + raised(ILLEGAL), "cuda_error", (3,)),
    "an old watchdog gives its rank": (f"what():  [Rank 3] NCCL watchdog thread terminated with exception: {ILLEGAL[14:]}", "cuda_error", (3,)),
    "a group rank is not named beside a global one": (f"[rank9]: {ILLEGAL}\nwhat():  [PG 2 Rank 1] exception: {ILLEGAL[14:]}", "cuda_error", (9,)),
    "a kill beats lost peers": (raised(GLOO_PEER_GONE, 0) + failed(2, -9, stopped=(0, 1), rank=2), KILLED, (2,)),
    "a local rank on a later node is not named": (raised(GLOO_PEER_GONE, 12) + failed(2, -9), KILLED, ()),
    "an abort or an exit code names nobody": (failed(1, -6, rank=1), KILLED, ()),
    "the launcher's own kill is no cause": (failed(0, 1, stopped=(1,)) + "rank : 1 (local_rank: 1)\nexitcode : -9 (pid: 501)\n", APP, ()),
    "the OOM killer explains a kill": (failed(2, -9, rank=2) + "slurmstepd: error: Detected 1 oom_kill event in StepId=5.0.", "host_oom", (2,)),
    "an Xid explains a CUDA error": (raised(ILLEGAL, 1) + "NVRM: Xid (PCI:0000:9b:00): 79, GPU has fallen off the bus.", "gpu_fault", ()),
    "a link error beats timeouts": (LINK_DOWN + timeouts(0, 1, 3), "network_error", ()),
    "a timeout beats later link errors": (timeouts(0, 1, 3) + LINK_DOWN, TIMEOUT, (2,)),
    "rank 0 never sent the id": (raised(NO_ID.format(3, "Socket Timeout"), 3), "rendezvous_failure", (0,)),
    "a subgroup's first rank is unknown": (raised(NO_ID.format(1, "Socket Timeout"), 9), "rendezvous_failure", ()),
    "a lost store names nobody": (raised(NO_ID.format(3, "Connection reset by peer"), 3), "rendezvous_failure", ()),
    "a cancellation beats what it causes": (CANCELLED + raised(GLOO_PEER_GONE, 0) + failed(2, -9, rank=2), "terminated", ()),
    "a cancellation after a death is no cause": ("srun: error: n1: task 1: Exited with exit code 1\n" + CANCELLED, APP, ()),
    "a caught OOM": (steps(1, 2) + raised(OOM, 1) + steps(3, 9), "none", ()),
    "one more step is no survival": (steps(1, 2) + raised(OOM, 1) + steps(3, 3), "cuda_oom", (1,)),
    "a caught OOM and a later hang": (raised(OOM, 1) + steps(3, 9) + timeouts(0, 1, 3), TIMEOUT, (2,)),
    "buffered steps after a fatal error": (raised(OOM, 1) + steps(3, 9) + failed(1, 1, rank=1), "cuda_oom", (1,)),
    "a loud optional import": (raised("ImportError: no apex") + world(4), "none", ()),
    "a harmless traceback excuses no other": ("Exception ignored in: <f>\n" + raised("odd.Thing: x") + raised(BUG, 1), APP, (1,)),
    "the latest run decides": (raised(OOM, 1) + failed(1, 1) + LAUNCH + "\n" + timeouts(0, 1, 3), TIMEOUT, (2,)),
    "a silent restart": (raised(OOM, 1) + failed(1, 1) + timeouts(1, 0, 3), TIMEOUT, (2,)),
    "logs joined end to end": ("".join(steps(1, 3) + timeout(rank) for rank in (0, 1, 3)), TIMEOUT, (2,)),
    "an excerpt that fills half a node": (timeouts(5, 6, 7), TIMEOUT, ()),
    "a second node of four": (timeouts(5, 6, 7) + failed(1, -6, rank=5), TIMEOUT, (4,)),
    "the launcher had four more silent workers": (timeouts(1, 2, 3) + failed(1, -6, stopped=(0, *range(2, 8))), TIMEOUT, ()),
    "a second node of six": (timeouts(*range(6, 12)), TIMEOUT, ()),
    "an excerpt that ends at an even rank": (timeouts(0, 2, 3, 4), TIMEOUT, ()),
    "a stated odd size": (world(5) + timeouts(0, 2, 3, 4), TIMEOUT, (1,)),
    "a silent rank was aborted like the rest": (timeouts(0, 1, 3) + failed(2, -6, rank=2), TIMEOUT, ()),
    "a silent rank lost its communicator": (caught(0) + caught(1) + caught(3) + "RuntimeError: NCCL communicator was aborted on rank 2.", TIMEOUT, ()),
    "another rank's tuning hides no fatal error": (raised(OOM, 1) + "Ignoring this choice.\n" + failed(1, 1, rank=1), "cuda_oom", (1,)),
    "a thread's error excuses no other": ("Exception in thread T:\n" + raised("OSError: 9") + raised(BUG, 1), APP, (1,)),
    "an error inside a collective may be any rank's": (raised(IN_COLLECTIVE, 1), APP, ()),
    "and yields to one outside": (raised(IN_COLLECTIVE, 1) + raised(BUG, 2), APP, (2,)),
    "a checkpoint relays another rank's error": (raised("a.CheckpointException: ranks", 0) + "[rank0]: Traceback (most recent call last): (RANK 3)\n[rank0]: OSError: full", APP, ()),
    "a kernel's assertion belongs to the rank that then fails": (ASSERTION + raised("RuntimeError: CUDA error: CUBLAS_STATUS_NOT_INITIALIZED", 2), "cuda_error", (2,)),
    "DeepEP traps after its timeout": ("DeepEP timeout check failed: 0\n" + raised(ILLEGAL, 0), TIMEOUT, ()),
    "PALS names the rank": ("n2: rank 9 exited with code 139\nn1: rank 0 died from signal 15\n", KILLED, (9,)),
    "horovodrun tags the rank": (f"[3]<stderr>:{OOM}", "cuda_oom", (3,)),
    "a checkpoint lists the rank that failed": (saving([6], 0) + saving([6], 1), APP, (6,)),
    "and so it does for a known error": (saving([6], 2, OOM), "cuda_oom", (6,)),
    "its printers are innocent when their lines mix": ("".join(sorted((saving([6], 0) + saving([6], 1)).splitlines(True), key=lambda line: "OSError" in line)), APP, (6,)),
    "a checkpoint that fails everywhere names nobody": (saving(range(8), 0), APP, ()),
    "the tail of a checkpoint's error names nobody": ("".join(saving([6], 21).splitlines(True)[-2:]), APP, ()),
    "a rank's own error in a checkpoint names it": (raised(IN_CHECKPOINT + "[rank3]: " + BUG, 3), APP, (3,)),
    "ray train heads an error with its rank": (GROUP_OF_8 + BY_RAY_TRAIN.format("5 Error Snippet]:") + raised(BUG), APP, (5,)),
    "or with all of them": (GROUP_OF_8 + BY_RAY_TRAIN.format("0,1,2,3,4,5 Error Snippet]:") + raised(BUG), APP, ()),
    "torchtitan's prefix is a local rank": (titan(1, "[titan] step: 3  loss: 2.0  mfu: 9%\n" + raised(BUG)) + failed(1, 1, rank=41), APP, (41,)),
    "and PyTorch's behind it is global": (titan(1, raised(OOM, 41) + "  what():  " + OOM), "cuda_oom", (41,)),
    "two prefixes from PyTorch are no role": ("[rank1]:" + timeouts(2) + timeouts(0, 1) + failed(1, -6, stopped=(0, 2, 3)), TIMEOUT, (3,)),
    "ft_launcher kills a rank that waits": ("[WARNING] Did not get initial heartbeat. Waited 90.00 seconds.\n" + failed(3, -9, rank=3), TIMEOUT, ()),
    "also for a section": ("[WARNING] Section 'step' has been open for 61.20 seconds. Timeout is 60.00 seconds.\n" + failed(3, -9, rank=3), TIMEOUT, ()),
    "a frame's name is no exception": (steps(1, 3) + "Exception ignored in: <f>\n" + raised('  File "a.py", line 2, in raiseLastError\nOSError: 9'), "none", ()),
    "a log that ends one step after a caught error": (steps(1, 2) + graded(1) + steps(3, 3), "none", ()),
    "one step does not undo it if the job then dies": (steps(1, 2) + graded(1) + steps(3, 3) + failed(1, 1), APP, (1,)),
    "with no step the program may have ended on it": (steps(1, 2) + graded(1), APP, ()),
    "an error that was logged and survived before": (graded(1) + steps(1, 1) + graded(2), "none", ()),
    "shows that the program catches others too": (graded(1) + steps(1, 1) + graded(2) + graded(3).replace("Value", "Key"), "none", ()),
    "verl ends well after its loader is killed": (steps(1, 3) + raised("RuntimeError: DataLoader worker (pid 9) is killed by signal: Killed.") + "Final validation metrics: None\n", "none", ()),
    "a custom kernel's error comes before its worker's death": ("Failed: Cuda error /src/quick_reduce.cuh:9 'invalid value'\n" + worker_died(0), "cuda_error", ()),
    "a failed capture may only repeat a lost peer": (raised(GLOO_PEER_GONE) + raised("Exception: Capture cuda graph failed: x"), "network_error", ()),
    "but is no excuse for one that is not caught": (graded(1) + steps(1, 1) + graded(2) + raised(BUG), APP, ()),
    "nor for itself when it is not caught": (graded(1) + steps(1, 1) + raised("ValueError: no answer in sample 2"), APP, ()),
    "a server that goes on has survived its error": (graded(1) + SERVES, "none", ()),
    "so has one that refuses the request": (graded(1) + 'INFO: 192.0.2.9:4 - "POST /v1/completions HTTP/1.1" 400 Bad Request\n', "none", ()),
    "or lives until it is told to stop": (graded(1) + TOLD_TO_STOP, "none", ()),
    "a fault with no rank is that of the one that never timed out": (BAD_ACCESS + world(4) + timeouts(0, 1, 3), "cuda_error", (2,)),
    "but a rollout engine does not excuse the trainer": (raised(OOM) + SERVES, "cuda_oom", ()),
    "a server's errors after it was told to stop": (SERVES + TOLD_TO_STOP + ENGINE_DEAD + worker_died(1), "none", ()),
    "a server that stops itself has failed": (graded(1) + "CRITICAL MQLLMEngine is already dead, terminating server process\n" + TOLD_TO_STOP, APP, ()),
    "a job may fail after its server has stopped": (steps(1, 3) + TOLD_TO_STOP + raised("RayTaskError(KeyError): x"), APP, ()),
    "and a stopped server's node may run out of memory": (TOLD_TO_STOP + "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0\n", "host_oom", ()),
    "a server's errors before it was told to stop": (ENGINE_DEAD + TOLD_TO_STOP, "unknown", ()),
    "vLLM names the worker that died": (worker_died(3) + ENGINE_DEAD, KILLED, (3,)),
    "within its own engine": (worker_died(3, engine=1), KILLED, ()),
    "and it may only have lost a peer": (raised(REMOTE_ERROR, 3) + worker_died(3), "network_error", ()),
    "vLLM's RPC timeout is a hang": (raised("TimeoutError") + raised("TimeoutError: RPC call to execute_model timed out.") + ENGINE_DEAD, TIMEOUT, ()),
    "the monitor ends the late rank too": (timeouts(0, 1) + dump_signal(3, 0, 99, 99) + cpp(3) + "Terminating the process after attempting to dump debug info, due to collective timeout or exception.\n", TIMEOUT, (3,)),
    "monarch gives up": (steps(1, 3) + "Unhandled mesh failure, crashing! MeshFailure(rank=7)\n", "unknown", ()),
    "an eviction explains what follows": (EVICTION + raised(BUG), "terminated", ()),
    "and can be survived": (EVICTION + steps(1, 3), "none", ()),
    "Xid 45 passes its cause on": (XID_45.format(" caused by previous Xid 146"), "gpu_fault", ()),
    "which may be the program's": (XID_45.format(" caused by previous Xid 31"), "cuda_error", ()),
    "the launcher outranks the text before an error": ("[rank0]: reading shard 9 " + ILLEGAL + "\n" + failed(3, 1, stopped=(0, 1, 2), rank=3), "cuda_error", (3,)),
    "and the line above it": ("(Worker_TP0 pid=3) Traceback (most recent call last):\n" + ILLEGAL + "\n" + failed(3, 1, stopped=(0, 1, 2), rank=3), "cuda_error", (3,)),
    "but not a rank's own traceback": (raised(ILLEGAL, 0) + failed(3, -6, stopped=(0, 1, 2), rank=3), "cuda_error", (0,)),
    "one rank cannot reach a peer's memory": (raised(NO_PEER, 6), "gpu_fault", (6,)),
    "several cannot": (raised(NO_PEER, 6) + raised(NO_PEER, 1), "gpu_fault", ()),
    "or the peer has died": (raised(NO_PEER, 6) + failed(2, -9, rank=2), "gpu_fault", ()),
    "the EFA plugin fails, and NCCL has no other network": (NO_EFA + raised("DistBackendError: NCCL error in: x.cpp:9, internal error", 0), "network_error", ()),
    "or it has one": (NO_EFA + "n1:4:5 [0] NCCL INFO Using network Socket\n" + raised("DistBackendError: NCCL error in: x.cpp:9, internal error", 0), "nccl_error", ()),
    "megatron gives the rank in its message": (raised("AssertionError: Rank 9: found NaN in the loss"), APP, (9,)),
}  # fmt: skip
