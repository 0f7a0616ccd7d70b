"""What torchrun logs when its workers have ended and its last wait for the other nodes fails."""

NO_BYTES = "Failed to recv, got 0 bytes. Connection was likely closed. Did the remote server shutdown or crash?"
GONE = f"torch.distributed.DistNetworkError: {NO_BYTES}"
STORE_LOST = f"[W520 10:00:00.472453958 TCPStore.cpp:135] [c10d] recvValue failed on SocketImpl(fd=3): {NO_BYTES}\n"
ON_EACH_LINE = "E0520 10:00:00.422000 77 torch/distributed/elastic/agent/server/api.py:1013] "


def at_the_barrier(
    error=GONE, prefix=ON_EACH_LINE, announcement="Error waiting on exit barrier. Elapsed: 0.01 seconds"
):
    lines = (
        announcement,
        "Traceback (most recent call last):",
        '  File "/env/torch/distributed/elastic/agent/server/api.py", line 999, in _exit_barrier',
        "    store_util.barrier(",
        error,
    )
    return "".join(f"{prefix}{line}\n" for line in lines)
