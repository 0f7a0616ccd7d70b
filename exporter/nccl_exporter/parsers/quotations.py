"""Tells a message that some program quotes from the message itself, as far as the text before it allows."""

import re

_DOUBLE, _SINGLE, _BACKTICK, _BACKSLASH = b"\"'`\\"
_OPEN_SINGLE_QUOTE = re.compile(rb"[:=(\[,] ?['`][^'`]*$")
# PyTorch writes these straight to standard error, so no logger of the job's own puts them into a string.
_RAW_PREFIX = re.compile(rb"\[rank\d{1,7}\]:|\[E[\d ]")


def is_quoted(head: bytes, *, may_be_logged: bool) -> bool:
    """`may_be_logged` is for an exception's text, which the job's own logger may well wrap in JSON."""
    if not (_DOUBLE in head or _SINGLE in head or _BACKTICK in head or _BACKSLASH in head):
        return False
    if head.count(b'"') % 2 != head.count(b'\\"') % 2:
        start = head.replace(b'\\"', b"..").rfind(b'"')
    elif found := _OPEN_SINGLE_QUOTE.search(head):
        start = found.start()
    else:
        start = head.find(b"\\n")  # A string of many lines, which began before this message's record.
    return start >= 0 and (not may_be_logged or _RAW_PREFIX.search(head, start) is not None)
