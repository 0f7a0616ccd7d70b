"""Who may use the responder's routes."""

import asyncio
import base64
import os
import sys
from collections.abc import Callable, Sequence
from ipaddress import ip_address
from pathlib import Path

from aiohttp import web

from nccl_exporter.tokens import Token, is_among

_OPEN_TO_ALL = ("/metrics", "/healthz")
_Address = tuple[str, int]


class Access:
    def __init__(self, tokens: Sequence[Token], listens_on: Callable[[], Sequence[str]]) -> None:
        self._tokens, self._listens_on = tokens, listens_on

    async def admits(self, request: web.Request) -> bool:
        if request.path in _OPEN_TO_ALL or request.get_extra_info("peercert"):
            return True
        if is_among(_password(request.headers.get("Authorization", "")), self._tokens):
            return True
        if not all(ip_address(host).is_loopback for host in self._listens_on()):
            return False
        # Other tenants may be logged in on this machine. The webhook shows them nothing, and is not believed.
        if request.path == "/webhook":
            return True
        client, server = request.get_extra_info("peername"), request.get_extra_info("sockname")
        return bool(client and server) and await asyncio.to_thread(_user_of, client, server) in (0, os.geteuid())


def _password(authorization: str) -> bytes:
    """As a browser sends it, or as Alertmanager does."""
    scheme, _, value = authorization.partition(" ")
    try:
        offered = value.strip().encode("ascii")
        return base64.b64decode(offered).partition(b":")[2].strip() if scheme.lower() == "basic" else offered
    except ValueError:
        return b""


def _user_of(client: _Address, server: _Address) -> int | None:
    """Who holds the client's end of a connection within this machine."""
    # A client may reach an IPv4 address through an IPv6 socket.
    for table, prefix in (("tcp6", ""),) if ":" in client[0] else (("tcp", ""), ("tcp6", "::ffff:")):
        ends = [_as_listed(prefix + host, port) for host, port, *_ in (client, server)]
        path = Path("/proc/net", table)
        for row in map(str.split, path.read_text().splitlines() if path.exists() else ()):
            # A socket that has been closed has no inode, and is listed as root's.
            if row[1:3] == ends and row[9] != "0":
                return int(row[7])
    return None


def _as_listed(host: str, port: int) -> str:
    packed = ip_address(host).packed
    words = (int.from_bytes(packed[at : at + 4], sys.byteorder) for at in range(0, len(packed), 4))
    return "".join(f"{word:08X}" for word in words) + f":{port:04X}"
