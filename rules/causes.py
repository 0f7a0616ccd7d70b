"""How the causes in logs weigh against each other. `analyze` has the same tables, and a test compares the outcomes."""

# Of causes that nothing puts in order, the first here is the likeliest root.
PRIORITY = (
    "gpu_fault",
    "host_oom",
    "cuda_oom",
    "cuda_error",
    "collective_mismatch",
    "process_killed",
    "application_error",
    "network_error",
    "nccl_error",
    "rendezvous_failure",
    "collective_timeout",
    "watchdog_hang",
    "terminated",
    "unknown",
)

# The rest are regular expressions for the label `cause`.
WAITING = "collective_timeout|watchdog_hang"
NO_FAULT = f"{WAITING}|terminated|unknown"
# What victims print too: a lost peer, an abort, an exit code.
SYMPTOMS = "process_killed|application_error|network_error|nccl_error|rendezvous_failure|unknown"

_DEVICE = "gpu_fault|host_oom|cuda_oom"
# What can explain a first failure, even when it is printed later.
EXPLAINED_BY = {
    "cuda_oom": "gpu_fault",
    f"cuda_error|network_error|rendezvous_failure|{WAITING}": _DEVICE,
    "process_killed|application_error|nccl_error": f"{_DEVICE}|cuda_error|collective_mismatch",
    # A launcher reports a death only after the survivors have tripped over it.
    "application_error": "process_killed",
    "terminated": "host_oom",
}
