"""The pod or Slurm job that a process belongs to, from /proc/PID/cgroup."""

import re

# Not anchored: a private cgroup namespace shows relative paths. The first match is the outermost
# folder, so a job that may create cgroups below its own cannot pose as another.
_OWNER = re.compile(
    r"[/-]pod(?P<pod>[0-9a-f]{8}(?:[-_]?[0-9a-f]{4}){3}[-_]?[0-9a-f]{12})\b"
    r"|slurmstepd\.scope/(?!system\b)(?:job_)?(?P<v2>\w+)"
    r"|/slurm[^/\n]{0,64}/uid_\d+/job_(?P<v1>\d+)"
    r"|\.\./job_(?P<relative>\d+)/step_"
)


def owner(cgroup: str) -> tuple[str | None, str | None]:
    """The pod's UID and the Slurm job's id. Both are set where Slurm runs inside the pod."""
    found = _OWNER.search(cgroup)
    # Below their own systemd manager, users may name cgroups as they please.
    if found is None or "/user@" in cgroup[cgroup.rfind("\n", 0, found.start()) + 1 : found.start() + 6]:
        return None, None
    if not found["pod"]:
        return None, _job_id(found)
    # The pod's owner made those folders, so that id can give a name, but never an account.
    inner_jobs = (_job_id(inner) for inner in _OWNER.finditer(cgroup, found.end()))
    return found["pod"].replace("_", "-"), next(filter(None, inner_jobs), None)


def _job_id(found: re.Match[str]) -> str | None:
    return found["v2"] or found["v1"] or found["relative"]
