"""Tells from a sample of a chunk whether a log is text."""

import re

_SAMPLE_BYTES = 4096
# A container runtime cuts long lines at any byte, and so may a chunk: parts of a character at an edge are no fault.
_CUT_CHARACTER = re.compile(rb"(?:^| [PF] )[\x80-\xbf]{1,3}|[\xc2-\xf4][\x80-\xbf]{0,2}(?:\n|\Z)")


def is_binary(chunk: bytes) -> bool:
    """Binary at both ends. A single run of NULs is a hole, which a crash or a truncation leaves in a text log."""
    return _has_scattered_nuls(chunk[:_SAMPLE_BYTES]) and _has_scattered_nuls(chunk[-_SAMPLE_BYTES:])


def flaw(chunk: bytes) -> str | None:
    sample = chunk[:_SAMPLE_BYTES]
    if _has_scattered_nuls(sample):
        return "binary"
    if _is_utf8(sample) or _is_utf8(_CUT_CHARACTER.sub(_whole_characters, sample)):
        return None
    return "not_utf8"


def _has_scattered_nuls(sample: bytes) -> bool:
    return b"\0" in sample and bool(sample[sample.find(0) : sample.rfind(0)].strip(b"\0"))


def _whole_characters(cut: re.Match[bytes]) -> bytes:
    return cut[0].decode(errors="ignore").encode()


def _is_utf8(sample: bytes) -> bool:
    try:
        sample.decode()
    except UnicodeDecodeError:
        return False
    return True
