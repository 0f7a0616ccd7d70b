"""One spelling for collective operations and their sizes, whoever reports them."""

from functools import lru_cache

from nccl_exporter.limits import KIB, MIB

# Searched in order, so `reduce` comes after the names that contain it.
_OPS = (
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "broadcast",
    "barrier",
    "reduce",
    "gather",
    "scatter",
    "send",
    "recv",
    "coalesced",
)
_SIZE_CLASSES = ((64 * KIB, "0-64KiB"), (4 * MIB, "64KiB-4MiB"), (128 * MIB, "4MiB-128MiB"))


@lru_cache(maxsize=256)
def op_label(name: str) -> str:
    """`_ALLGATHER_BASE`, `nccl:all_gather` and `AllGather` are all `all_gather`; anything unknown is `other`."""
    squeezed = name.lower().replace("_", "")
    return next((op for op in _OPS if op.replace("_", "") in squeezed), "other")


def size_class(size_bytes: int) -> str:
    return next((label for bound, label in _SIZE_CLASSES if size_bytes < bound), "128MiB+")
