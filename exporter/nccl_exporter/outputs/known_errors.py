"""What to do about an error that is known by its words, or by the frames that raised it."""

import re
from typing import NamedTuple

from nccl_exporter.events import summaries


class KnownError(NamedTuple):
    words: str  # a pattern for the error's summary and message
    advice: str
    frames: str = ""  # a pattern for its traceback, which must match too

    def fits(self, words: str, frames: str) -> bool:
        return bool(re.search(self.words, words) and re.search(self.frames, frames))


def _own(*texts: str) -> str:
    """A pattern for any of these summaries. All other words in the table are the logs' own."""
    return "|".join(map(re.escape, texts))


_SERVER = r"vllm|sglang"
_SAVES = r"checkpoint|serialization\.py|safetensors"
_NO_GPU_MEMORY = _own(summaries.NO_GPU_MEMORY, summaries.NCCL_NO_GPU_MEMORY)

# The more particular come first.
KNOWN_ERRORS = (
    # Storage
    KnownError(
        r"No space left on device|Disk quota exceeded|Errno (?:28|122)\]|unexpected pos \d|file write failed",
        "A disk or a quota is full. Check the path that was written with `df -h`, `df -i` and `quota`; for a "
        "checkpoint, keep fewer or save elsewhere. Caches, /tmp and /dev/shm fill up too.",
    ),
    KnownError(
        r"Stale file handle|Input/output error|Errno (?:5|116)\]",
        "The file system failed. Check its mount on that node. If ranks share a compiler's cache on it, give each "
        "node its own TRITON_CACHE_DIR and TORCHINDUCTOR_CACHE_DIR.",
    ),
    KnownError(
        r"Too many open files", "Raise the limit on open files with `ulimit -n`, or use fewer DataLoader workers."
    ),
    KnownError(
        r"PermissionError|Read-only file system",
        "The job may not write there. Change the path, its owner or its mount; caches default to the home folder.",
    ),
    KnownError(
        r"Missing key in checkpoint|[Ss]ize mismatch|shape mismatch for|(?:Missing|Unexpected) key",
        "The checkpoint does not fit this model. Use the model settings, layout and library version that saved it, or "
        "convert it. To change the optimizer or the layout, load the weights alone.",
    ),
    KnownError(
        r"checkpoint.{0,80}do(?:es)? not match",
        "A setting differs from the run that saved the checkpoint. Restore it, or tell the trainer to override it.",
    ),
    KnownError(
        r"Weights only load failed",
        "Since PyTorch 2.6, `torch.load` refuses other objects. If you trust the file, pass weights_only=False.",
    ),
    KnownError(
        r"FileNotFoundError|EOFError|UnpicklingError|PytorchStreamReader failed|SafetensorError",
        "The checkpoint is incomplete, or not in sight of every node. Check that its save ended and that the folder "
        "is shared, or resume from the one before.",
        _SAVES,
    ),
    KnownError(r"FileNotFoundError", "Check that the path exists on every node, and inside the container."),
    # Installed packages
    KnownError(
        r"undefined symbol|GLIBC(?:XX)?_[\d.]+' not found",
        "That library was built against another PyTorch, CUDA or C++ runtime. Reinstall or rebuild it for the ones "
        "that are installed, and check that LD_LIBRARY_PATH puts no other copy first.",
    ),
    KnownError(
        r"cannot open shared object file",
        "Install that library on every node, in the version that is asked for, or add its folder to LD_LIBRARY_PATH.",
    ),
    KnownError(
        r"ModuleNotFoundError",
        "Install that module in the Python that the ranks use, on every node. If it is there, its version does not "
        "fit.",
    ),
    KnownError(
        r"cannot import name|unexpected keyword argument|required (?:positional|keyword-only) argument"
        r"|positional arguments? but|module '[\w.]+' has no attribute|incompatible function arguments",
        "The caller and the library that it calls are of versions that do not fit. Install the versions that the "
        "framework pins, or upgrade both.",
    ),
    KnownError(
        r"no kernel image|unsupported toolchain|driver version is insufficient|driver on your system is too old",
        "The build does not fit this GPU or its driver. Install one for this GPU's architecture and CUDA version, or "
        "upgrade the driver.",
    ),
    # The GPU
    KnownError(
        _own(summaries.CAPTURE_FAILED)
        + r"|stream is capturing|(?:during|stream) capture|[cC]apture (?:cuda )?graph failed|graph capture",
        "A CUDA graph could not be captured: something synchronised, allocated or failed meanwhile. Switch graphs off "
        "to get going and to see the first error: --enforce-eager in vLLM, --disable-cuda-graph in SGLang. Graphs "
        "need memory too, so try a lower gpu_memory_utilization or mem_fraction_static.",
    ),
    KnownError(
        r"custom_all_reduce",
        "Pass --disable-custom-all-reduce. It does not work with expandable_segments, or without peer access.",
    ),
    KnownError(
        _own(summaries.GPU_NEARLY_FULL),
        "A GPU's memory ran short just before, and kernels then fail in other ways. Try a smaller batch first.",
    ),
    KnownError(
        f"(?:{_NO_GPU_MEMORY}): out of memory",
        "This came from CUDA itself, outside PyTorch's allocator. Look for another process on that GPU, such as one "
        "that an earlier job left, and try another node.",
    ),
    KnownError(
        r"KV cache|cache blocks|Free memory on device|Not enough memory",
        "The server's share of GPU memory does not fit. Free the GPU of other processes, or change "
        "gpu_memory_utilization (vLLM) or mem_fraction_static (SGLang), or shorten the longest context.",
    ),
    KnownError(
        _NO_GPU_MEMORY,
        "The inference engine left too little room. Lower gpu_memory_utilization (vLLM) or mem_fraction_static "
        "(SGLang), or its batch limits. Where it shares GPUs with a trainer, offload the trainer while it generates.",
        _SERVER,
    ),
    KnownError(
        _NO_GPU_MEMORY,
        "It ran out while saving or loading. Shard the checkpoint or pass it through host memory, and empty the "
        "cache first.",
        _SAVES,
    ),
    KnownError(
        _NO_GPU_MEMORY,
        "It ran out on the logits. Use a smaller micro-batch or fewer tokens in each, or a chunked or fused loss.",
        r"cross_entropy|log_?prob|logits|entropy|log_softmax",
    ),
    KnownError(
        _own(summaries.NCCL_NO_GPU_MEMORY),
        "NCCL allocates outside PyTorch's cache, when a group is first used. Leave it room, or empty the cache first.",
    ),
    KnownError(
        r"device-side assert",
        "An index is out of range. Check token ids against the vocabulary, labels against the classes, and the "
        "sequence length against the model's.",
    ),
    KnownError(
        _own(summaries.SAME_GPU, summaries.NO_GPU) + r"|invalid device ordinal",
        "Ranks and GPUs do not match. Compare the processes on each node with CUDA_VISIBLE_DEVICES, and have each rank "
        "call `torch.cuda.set_device` with its local rank. Under Ray, see RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES.",
    ),
    KnownError(
        _own(summaries.PEER_MEMORY),
        "A peer that has died causes this too, as does a kernel's bad address. Look for an earlier error on the other "
        "ranks, and for Xid errors on the node, before you replace anything.",
    ),
    KnownError(
        r"illegal memory access|illegal instruction|misaligned address",
        "An engine's kernel failed. Try --enforce-eager (vLLM) or --disable-cuda-graph (SGLang), another attention "
        "backend, and a newer release.",
        _SERVER,
    ),
    # NCCL
    KnownError(
        _own(summaries.NO_SHARED_MEMORY, summaries.LOADER_KILLED + "Bus error") + r"|/dev/shm",
        "Enlarge /dev/shm: --shm-size or --ipc=host in Docker, an emptyDir with medium Memory in Kubernetes.",
    ),
    KnownError(_own(summaries.NO_ALGORITHM), "Unset NCCL_ALGO and NCCL_PROTO, or set them for single operations only."),
    KnownError(
        _own(summaries.NO_NETWORK, summaries.NO_NAMED_NETWORK),
        "The network that NCCL_NET asks for did not start. Check its plugin and adapters on that node, or unset it.",
    ),
    KnownError(
        r"unhandled system error",
        "A socket or shared memory failed. Between nodes, check the firewall and NCCL_SOCKET_IFNAME; within one, "
        "the size of /dev/shm.",
    ),
    KnownError(
        r"No backend type associated",
        "A tensor is on a device that its group does not serve. Move it to the GPU, or add gloo to the group.",
    ),
    KnownError(r"NVLink SHARP", "Restart the node's fabric manager, or set NCCL_NVLS_ENABLE=0."),
    KnownError(
        _own(summaries.NO_PEER_MAPPING) + r"|peer access",
        "The GPUs cannot reach each other's memory. Set NCCL_P2P_DISABLE=1 to confirm it, then check ACS and the "
        "IOMMU.",
    ),
    KnownError(
        r"ibv_(?:reg_mr|create_qp|create_cq) failed",
        "Lift the limit on locked memory (`ulimit -l unlimited`, or IPC_LOCK in a container), and check "
        "nvidia-peermem.",
    ),
    KnownError(
        _own(summaries.TRANSFER) + r"|ibv_modify_qp failed",
        "If this is at start-up, check NCCL_IB_HCA and NCCL_IB_GID_INDEX; NCCL_IB_DISABLE=1 shows whether RDMA is "
        "the cause.",
    ),
    KnownError(
        _own(summaries.NO_EFA, summaries.NO_EFA_CONNECTION),
        "Check that `fi_info -p efa` lists the adapters inside the container, and that aws-ofi-nccl fits its libfabric "
        "and NCCL. On a node with no EFA, set NCCL_NET_PLUGIN=none.",
    ),
    KnownError(
        _own(summaries.NO_PEER, summaries.NO_GLOO_MESH, summaries.NO_INTERFACE),
        "Set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to an interface on which all nodes reach each other, and check "
        "the firewall.",
    ),
    KnownError(
        _own(summaries.PORT_IN_USE), "Choose another port, or end the processes of an earlier run that still hold it."
    ),
    # Supervisors
    KnownError(
        _own(summaries.EVICTED),
        "The cluster took a pod or node away. `kubectl get events` says why: for local storage or memory, request "
        "more; for a preemption, use a higher priority or nodes that are not spot.",
    ),
    KnownError(r"TIME LIMIT|time limit|RUNLIMIT", "Ask for more time, or save and exit before the limit and requeue."),
    KnownError(
        _own(summaries.NO_HEARTBEAT),
        "The job stood still, and its launcher killed it; the rank that died first may only have been waiting. If it "
        "was saving, evaluating or starting, raise the launcher's heartbeat or section timeout.",
    ),
    KnownError(
        _own(summaries.JAX_LOST),
        "One process died, or stood still past JAX's heartbeat timeout. Read the log of the task that the message "
        "lists. If that was only busy, raise heartbeat_timeout_seconds in `jax.distributed.initialize`.",
    ),
    KnownError(
        _own(summaries.VLLM_SILENT, summaries.SGLANG_WATCHDOG),
        "The server's workers hung, or took very long over one batch. If they were compiling or loading, raise "
        "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS or --watchdog-timeout. Otherwise try without CUDA graphs and with "
        "--disable-custom-all-reduce, and take the workers' stacks with py-spy.",
    ),
    KnownError(
        _own(summaries.RAY_FREED_MEMORY),
        "Ray lists the largest processes below that line. Offload less to the host, or run fewer workers on a node.",
    ),
    # Crashes
    KnownError(
        _own(summaries.CRASHED) + "Floating.point",
        "Native code divided by zero. Check for an empty tensor or batch. Some releases of cuBLAS do this on GPUs "
        "such as the H20, so try another nvidia-cublas.",
    ),
    KnownError(
        _own(summaries.CRASHED) + "(?:Segmentation|Illegal)",
        "Native code crashed. The stack of the current thread, which PYTHONFAULTHANDLER=1 prints, shows in which "
        "library. Upgrade that, or rebuild it for this PyTorch.",
    ),
    # Training
    KnownError(
        _own(summaries.BAD_COMMAND_LINE),
        "Correct the argument that the line names, or remove it. This version of the program may not have it.",
    ),
    KnownError(
        _own(summaries.RAISED) + "StopIteration",
        "The data ran out. Train for fewer steps, repeat the data, or stop at its end.",
    ),
    KnownError(
        r"(?:unsupported operand|not supported between).{0,80}NoneType", "A setting that this line needs is not set."
    ),
    KnownError(
        _own(summaries.NO_GRADIENT),
        "Freeze or remove the parameters that the loss does not use, or pass find_unused_parameters=True.",
    ),
    KnownError(
        r"\b(?:NaN|nan|Inf)\b",
        "The numbers diverged. Resume from an earlier checkpoint with a lower learning rate or more precision, and "
        "check that batch. If it is always one rank, test its GPU.",
    ),
    KnownError(
        r"divisible|multiple of|world.size|[Ii]nvalid parallel",
        "The sizes do not fit together. Check the parallel sizes against the number of GPUs, the batch size, and the "
        "model's heads, layers and experts.",
    ),
    KnownError(
        r"InductorError|BackendCompilerFailed|TorchRuntimeError|CompilationError|"
        + _own(summaries.RAISED)
        + "Unsupported",
        "The compiler failed. Run without `torch.compile`, or clear its cache, and try a newer PyTorch.",
    ),
)
