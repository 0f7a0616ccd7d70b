"""The nodes to ask, from a list or from Slurm."""

import math
import re
from typing import NamedTuple

from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException

from nccl_exporter import limits
from nccl_exporter.identity.job_ports import job_ports
from nccl_exporter.sources.inputs import InputError
from nccl_exporter.sources.slurm.squeue import SqueueError, slurm_table

SLURM_JOB = re.compile(r"(?:slurm-)?([0-9]{1,19}(?:[_+][0-9]{1,10})?)(/.+)?")
DAEMON_PORT = 10128
_ITEM = re.compile(r"(?:[^,\s\[\]]|\[[^\[\]]*\])+")
_ADDRESS = re.compile(
    r"(?:(?P<scheme>https?)://)?(?:(?P<v6>\[[\da-fA-F.]*:[\da-fA-F:.]*\])|(?P<hosts>[\w.\-\[\],]+))(?::(?P<port>\d{1,5}))?/?"
)


class Target(NamedTuple):
    name: str
    urls: tuple[str, ...]  # where its daemon may be; none if that is not known


def listed_targets(text: str, scheme: str, slurm_ids: tuple[str, ...] = ()) -> list[Target]:
    """A host with no port is also asked where the daemons of these Slurm jobs would be."""
    if _ITEM.sub("", text).strip(", \t\r\n") or not (items := _ITEM.findall(text)):
        raise InputError(f"--nodes {text!r} is not a list such as gpu[001-064] or a,b:10128")
    targets: dict[str, Target] = {}
    for item in items:
        if not (address := _ADDRESS.fullmatch(item)) or not 0 < int(address["port"] or DAEMON_PORT) < 65536:
            raise InputError(f"{item!r} is not host[:port]")
        ports = [int(address["port"])] if address["port"] else _ports(slurm_ids)
        for host in [address["v6"]] if address["v6"] else expand_hosts(address["hosts"]):
            name = f"{host}:{address['port']}" if address["port"] else host
            targets[name] = Target(name, tuple(f"{address['scheme'] or scheme}://{host}:{port}" for port in ports))
        if len(targets) > limits.INSPECTED_NODES:
            raise _too_many()
    return list(targets.values())


def slurm_targets(job: str, scheme: str) -> tuple[str, list[Target]]:
    """The id by which the job's ranks know it, and its nodes. `job` may be an array's task, such as 12_3."""
    try:
        columns = "JobID", "HetJobID", "State", "NodeList"
        rows = slurm_table("squeue", "--states=all", f"--jobs={job}", columns=columns)
        # The number of an array brings all its tasks, and is also that of its last.
        rows = [row for row in rows if job in row[:2]] or rows
        if not rows:
            raise InputError(f"Slurm has no job {job}")
        leader = rows[0][1] if rows[0][1].isdecimal() and int(rows[0][1]) else rows[0][0]
        ids_of = {host: (leader, own) for own, _, _, hosts in rows if hosts.strip() for host in expand_hosts(hosts)}
        if not ids_of:
            raise InputError(f"Slurm job {job} is {rows[0][2]}, and has no nodes")
        # A node's name need not be one that resolves.
        known = slurm_table("sinfo", "--all", "--Node", columns=("NodeList", "NodeAddr"))
    except SqueueError as error:
        raise InputError(str(error)) from None
    addresses = {name: f"[{address}]" if ":" in address else address for name, address in known}
    return leader, [
        Target(host, tuple(f"{scheme}://{addresses.get(host, host)}:{port}" for port in _ports(ids)))
        for host, ids in ids_of.items()
    ]


def _ports(slurm_ids: tuple[str, ...]) -> list[int]:
    return list(dict.fromkeys([DAEMON_PORT, *(port for slurm_id in slurm_ids for port in job_ports(slurm_id))]))


def expand_hosts(hosts: str) -> list[str]:
    if "[" not in hosts:
        return hosts.split(",")
    # The library builds the whole set before it can tell its size.
    for item in _ITEM.findall(hosts):
        ranges = (re.findall(r"(\d{1,18})(?:-(\d{1,18}))?", inside) for inside in re.findall(r"\[(.*?)\]", item))
        sizes = (sum(abs(int(last or first) - int(first)) + 1 for first, last in spans) for spans in ranges)
        if math.prod(sizes) > limits.INSPECTED_NODES:
            raise _too_many()
    try:
        return list(NodeSet(hosts, resolver=RESOLVER_NOGROUP))
    except NodeSetException as error:
        raise InputError(f"{hosts!r} is not a host list: {error}") from None


def _too_many() -> InputError:
    return InputError(f"at most {limits.INSPECTED_NODES:,} nodes can be asked")
