"""Xid errors and OOM kills in the records of /dev/kmsg.

The record format is in the kernel's Documentation/ABI/testing/dev-kmsg, the OOM messages in mm/oom_kill.c and
mm/memcontrol.c, and the Xid lines in NVIDIA's open kernel modules. Process and cgroup names are chosen by tenants,
so each pattern is matched from the start of the message.
"""

import re
from typing import NamedTuple

from nccl_exporter.events.gpus import OomKilled, XidReported
from nccl_exporter.events.xids import FELL_OFF_THE_BUS, xid_severity

_RECORD = re.compile(rb"\d{1,4},(\d{1,20}),(\d{1,20}),[^;]*;(.*)")
_ADDRESS = r"(?:PCI:)?([0-9a-fA-F]{4,8}):([0-9a-fA-F]{2}:[0-9a-fA-F]{2})(?:\.\d)?"
_XID = re.compile(rf"NVRM: Xid \({_ADDRESS}[^)]*\): (\d{{1,4}}),(?: pid=[^,]*, name=.{{0,16}},)?(.*)")
_GPU_UUID = re.compile(rf"NVRM: GPU at {_ADDRESS}: (GPU-[0-9a-f-]{{36}})")
_OFF_THE_BUS = re.compile(rf"NVRM: (?:The NVIDIA )?GPU (?:at )?{_ADDRESS}.*fallen off the bus")
_OOM_SUMMARY = re.compile(r"oom-kill:.*?,task_memcg=(.*),task=.{0,16},pid=(\d{1,10}),uid=\d+$")
_OOM_GROUP = re.compile(r"Tasks in (.*) are going to be killed due to memory\.oom\.group set")
_OOM_KILL = re.compile(r"(?:(?:Memory cgroup out|Out) of memory[^:]*: )?Killed process (\d{1,10}) ")
# The lines about one incident are printed together.
_SAME_INCIDENT_SECONDS = 5.0


class Record(NamedTuple):
    sequence: int
    seconds_since_boot: float
    message: str


def parse_record(line: bytes) -> Record | None:
    """None for what is not a record, such as the indented key-value lines that follow one."""
    found = _RECORD.match(line)
    if found is None:
        return None
    return Record(int(found[1]), int(found[2]) / 1e6, found[3].decode(errors="replace").rstrip())


def _address(found: re.Match[str]) -> str:
    return f"{int(found[1], 16):04x}:{found[2].lower()}"


class KernelMessages:
    """Takes the messages in order, since one incident spans several."""

    def __init__(self) -> None:
        self._uuids: dict[str, str] = {}
        self._off_the_bus_at: dict[str, float] = {}
        self._oom_victim = (0, "")
        self._oom_group = ("", float("-inf"))
        self._killed_alone = 0

    def parse(self, message: str, time: float) -> XidReported | OomKilled | None:
        if found := _XID.match(message):
            return self._xid(_address(found), int(found[3]), found[4], time)
        if found := _OFF_THE_BUS.match(message):
            return self._xid(_address(found), FELL_OFF_THE_BUS, "", time)
        if found := _OOM_KILL.match(message):
            return self._oom_kill(int(found[1]), time)
        if found := _GPU_UUID.match(message):
            self._uuids[_address(found)] = found[3]
        elif found := _OOM_SUMMARY.match(message):
            self._oom_victim = (int(found[2]), found[1])
        elif found := _OOM_GROUP.match(message):
            self._oom_group = (found[1], time)
        return None

    def _xid(self, address: str, xid: int, text: str, time: float) -> XidReported | None:
        if xid == FELL_OFF_THE_BUS:  # said with the code, without it, or both
            before = self._off_the_bus_at.get(address, float("-inf"))
            self._off_the_bus_at[address] = time
            if time - before < _SAME_INCIDENT_SECONDS:
                return None
        severity, uuid = xid_severity(xid, text), self._uuids.get(address, "")
        return XidReported(reporter="kernel", xid=xid, severity=severity, time=time, pci_bus_id=address, uuid=uuid)

    def _oom_kill(self, pid: int, time: float) -> OomKilled | None:
        victim, victim_cgroup = self._oom_victim
        group, group_time = self._oom_group
        in_group = time - group_time < _SAME_INCIDENT_SECONDS
        if in_group and pid == self._killed_alone:  # a group kill names its first victim again
            return None
        if pid == victim or not in_group:
            self._killed_alone = pid
            return OomKilled(pid, victim_cgroup if pid == victim else "", time)
        return OomKilled(pid, group, time)
