"""Checks and decodes what a probe wrote: `nccl-probe VERSION LENGTH CRC32`, a newline, then that much JSON."""

import re
from binascii import crc32

import msgspec

from nccl_exporter import limits
from nccl_exporter.events.probe import ProbeRecord

VERSION = 1

_HEADER = re.compile(rb"nccl-probe (\d{1,9}) (\d{1,12}) ([0-9a-f]{8})\n")
_DECODER = msgspec.json.Decoder(ProbeRecord)


class BadRecord(ValueError):
    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


def parse_record(data: bytes) -> ProbeRecord:
    """Bytes past the stated length are the tail of an older, longer record, and are ignored."""
    header = _HEADER.match(data)
    if header is None:
        raise BadRecord("malformed", "not a probe record")
    version, length = int(header[1]), int(header[2])
    if version > VERSION:
        raise BadRecord("newer_version", f"record version {version} needs a newer nccl-exporter")
    if header.end() + length > limits.PROBE_RECORD_BYTES:
        raise BadRecord("too_large", f"record is over {limits.PROBE_RECORD_BYTES} bytes")
    body = data[header.end() : header.end() + length]
    if len(body) != length or crc32(body) != int(header[3], 16):
        raise BadRecord("torn", "record does not match its checksum")
    try:
        record = _DECODER.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadRecord("malformed", f"bad record: {error}") from None
    if record.rank >= record.world_size or (record.progress or 0) > record.written:
        raise BadRecord("malformed", "record contradicts itself")
    return record
