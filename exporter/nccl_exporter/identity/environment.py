"""What a rank's environment says of it. The environment holds secrets, so only these variables are kept."""

from collections.abc import Iterable, Mapping

from nccl_exporter.parsers.durations import parse_duration

# Rank and world size come in pairs. torchrun's come first: under srun the others number the launchers.
_RANK_AND_WORLD = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)
_LOCAL_RANK = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")
_ON, _OFF = ("", "1", "true", "yes", "on"), ("0", "false", "no", "off")
KEPT = frozenset(
    {
        *(name for pair in _RANK_AND_WORLD for name in pair),
        *_LOCAL_RANK,
        "GROUP_RANK",
        "LOCAL_WORLD_SIZE",
        "MASTER_ADDR",
        "MASTER_PORT",
        "NCCL_EXPORTER_JOB",
        "NCCL_EXPORTER_PAGING",
        "NCCL_EXPORTER_STALL_AFTER",
        "NNODES",
        "NODE_RANK",
        "SLURM_JOB_ID",
        "SLURM_JOB_NUM_NODES",
        "SLURM_NODEID",
        "SLURM_OPEN_MODE",
        "SLURM_RESTART_COUNT",
        "TORCHELASTIC_RUN_ID",
    }
)


def kept_variables(environ: bytes) -> dict[str, str]:
    pairs = (entry.partition("=") for entry in environ.decode(errors="replace").split("\0"))
    return {name: value[:500] for name, _, value in pairs if name in KEPT}


def _number(text: str | None) -> int | None:
    return int(text) if text and text.isascii() and text.isdigit() and len(text) < 8 else None


def rank_and_world(env: Mapping[str, str]) -> tuple[int, int] | None:
    for rank_name, world_name in _RANK_AND_WORLD:
        rank, world = _number(env.get(rank_name)), _number(env.get(world_name))
        if rank is not None and world is not None and rank < world:
            return rank, world
        if "LOCAL_RANK" in env:
            break  # Some launcher started this process, so an outer rank is the launcher's.
    return None


def first_number(env: Mapping[str, str], names: Iterable[str]) -> int | None:
    return next((_number(env[name]) for name in names if name in env), None)


def local_rank(env: Mapping[str, str]) -> int | None:
    return first_number(env, _LOCAL_RANK)


def stall_after(env: Mapping[str, str]) -> float | None:
    text = env.get("NCCL_EXPORTER_STALL_AFTER")
    try:
        return parse_duration(text) if text else None
    except ValueError:
        return None


def wants_paging(env: Mapping[str, str]) -> bool:
    return _paging(env) not in _OFF


def _paging(env: Mapping[str, str]) -> str:
    return env.get("NCCL_EXPORTER_PAGING", "").strip().strip("'\"").lower()


def bad_settings(env: Mapping[str, str]) -> list[str]:
    """In words, each of the job's own settings that cannot be read."""
    problems = []
    if env.get("NCCL_EXPORTER_STALL_AFTER") and stall_after(env) is None:
        problems.append("NCCL_EXPORTER_STALL_AFTER is ignored: it must be a duration above zero, such as 90s or 5m")
    if _paging(env) not in (*_ON, *_OFF):
        problems.append("NCCL_EXPORTER_PAGING is ignored: it must be true or false")
    return problems
