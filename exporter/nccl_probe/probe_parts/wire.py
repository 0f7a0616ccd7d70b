"""The record's framing. `nccl_exporter.events.probe` defines its fields."""

from __future__ import annotations

import binascii
import json
from typing import Any, Dict

Json = Dict[str, Any]

VERSION = 1
MAX_GROUPS = 128
MAX_PEERS = 16
MAX_TIMINGS = 256
MAX_NOTES = 8
MAX_PACE_BYTES = 128 * 1024
# Time is accounted for in slots of the wall clock, numbered from 1970.
SLOT_SECONDS, SLOTS_KEPT = 180, 6


def clean(text: object) -> str:
    """Short, and free of the lone surrogates that undecodable file names bring."""
    return str(text)[-500:].encode("utf-8", "replace").decode()


def encode(record: Json, pace: str = "null") -> bytes:
    """`pace` is JSON already, since it is large and seldom changes."""
    fields = json.dumps(record, separators=(",", ":"))
    body = (fields if pace == "null" else f'{fields[:-1]},"pace":{pace}}}').encode()
    return f"nccl-probe {VERSION} {len(body)} {binascii.crc32(body):08x}\n".encode() + body
