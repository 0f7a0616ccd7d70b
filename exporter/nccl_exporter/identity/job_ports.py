"""Where a job's own daemon listens. The nodes and `inspect` each work it out from the Slurm job id."""

from zlib import crc32

# Above the kernel's ephemeral ports. The id is hashed, since scripts often derive MASTER_PORT from it by arithmetic.
_PORTS = range(61_000, 65_536)
_CHOICES = 3


def job_ports(slurm_id: str) -> list[int]:
    """A daemon takes the first that is free."""
    return [_PORTS[crc32(f"nccl-exporter {slurm_id} {choice}".encode()) % len(_PORTS)] for choice in range(_CHOICES)]
