"""What a rank and its children move over TCP, seen from outside."""

import os
import socket
import struct
import time
from collections.abc import Iterator
from contextlib import suppress

from nccl_exporter import limits
from nccl_exporter.sources.procfs import Procfs
from nccl_probe.probe_parts.traffic import TCP_INFO, Sockets, Traffic

# The kernel's sock_diag, as `ss --tcp --info` asks it.
_NETLINK_SOCK_DIAG, _BY_FAMILY, _DUMP_REQUEST, _INFO = 4, 20, 0x301, 2
_CONNECTED = 1 << 1 | 1 << 4 | 1 << 5 | 1 << 8  # established, or closed by one side
_REQUEST = struct.Struct("=IHH8xBBBxI48x")
_HEADER, _INODE, _ATTRIBUTE = struct.Struct("=IH10x"), struct.Struct("=68xI"), struct.Struct("=HH")
_READING_HOLDS = 0.5


def _messages(family: int) -> Iterator[bytes]:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(1)
        wanted = (family, socket.IPPROTO_TCP, 1 << _INFO - 1, _CONNECTED)
        kernel.send(_REQUEST.pack(_REQUEST.size, _BY_FAMILY, _DUMP_REQUEST, *wanted))
        while data := kernel.recv(64 * limits.KIB):
            at = 0
            while at < len(data):
                length, kind = _HEADER.unpack_from(data, at)
                if kind != _BY_FAMILY:
                    return
                yield data[at + _HEADER.size : at + length]
                at += length + -length % 4


def _sockets() -> Sockets:
    """Of the daemon's own network namespace, by inode."""
    sockets: Sockets = {}
    for message in (message for family in (socket.AF_INET, socket.AF_INET6) for message in _messages(family)):
        at = _INODE.size
        while at < len(message):
            length, kind = _ATTRIBUTE.unpack_from(message, at)
            if kind == _INFO and length >= _ATTRIBUTE.size + TCP_INFO.size:
                sockets[_INODE.unpack_from(message)[0]] = TCP_INFO.unpack_from(message, at + _ATTRIBUTE.size)
            at += length + -length % 4
    return sockets


class NodeSockets:
    """One reading serves all the ranks that are looked at in one pass."""

    def __init__(self) -> None:
        self._sockets: Sockets = {}
        self._read_at = float("-inf")

    def read(self) -> Sockets:
        if time.monotonic() - self._read_at > _READING_HOLDS:
            self._read_at, self._sockets = time.monotonic(), {}
            with suppress(OSError):
                self._sockets = _sockets()
        return self._sockets


class RankTraffic:
    def __init__(self, procfs: Procfs, node: NodeSockets) -> None:
        self._procfs, self._node = procfs, node
        self._traffic = Traffic()

    def forget(self) -> None:
        self._traffic.forget()

    def total(self, family: list[int], has_probe: bool) -> int:
        shares_network = False
        with suppress(OSError):
            shares_network = os.readlink(f"{self._procfs.root}/{family[0]}/ns/net") == os.readlink("/proc/self/ns/net")
            if not shares_network and not has_probe:
                return self._traffic.total({0: self._of_namespace(family[0])})
        if not shares_network:
            self._traffic.forget()
            return self._traffic.total({})
        known = self._node.read()
        return self._traffic.total({inode: known[inode] for inode in self._inodes(family) if inode in known})

    def _inodes(self, family: list[int]) -> Iterator[int]:
        for pid in family:
            with suppress(OSError):
                yield from (
                    int(link[8:-1]) for link in self._procfs.descriptors(pid).values() if link.startswith("socket:[")
                )

    def _of_namespace(self, pid: int) -> tuple[int, ...]:
        """Another namespace's sockets cannot be asked about, so its whole traffic stands in for the rank's."""
        rows = [row.partition(b":")[2].split() for row in self._procfs.read(pid, "net/dev").splitlines()[2:]]
        return tuple(sum(int(row[column]) for row in rows if len(row) > 9) for column in (0, 8, 1, 9))
