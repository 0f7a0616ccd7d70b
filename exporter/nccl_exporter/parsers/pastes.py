"""Mends a log that went through a terminal, a mail or a web form: wrapped lines, lost newlines, odd spaces.

The result has each line at its old number, so evidence still points into the file as it is.
"""

import re

from nccl_exporter.parsers.scanner import message_finder

_NARROWEST, _WIDEST = 40, 400
_MOST_PIECES = 64
_FLATTENED_BYTES = 1000
_TYPOGRAPHY = str.maketrans("\u00a0\u202f\u2018\u2019\u201c\u201d", "  ''\"\"", "\u200b\ufeff")
_ENTITIES = {"&lt;": "<", "&gt;": ">", "&quot;": '"', "&#39;": "'", "&#x27;": "'"}
_RECORD = (
    r"\[(?:rank|default)\d{1,7}\]:|\[[EWIF](?:\d{3,4} \d| \w{1,40}\.c)|[EWI]\d{4} \d\d:|\[?20\d\d-\d\d-\d\d[ T]\d"
    r"|Traceback \(|File \"|terminate called|what\(\):|frame #|(?:WARNING|ERROR|INFO):|(?:srun|slurmstepd): "
    r"|[\w.-]{1,64}:\d{1,9}:\d{1,9} \[|(?:[a-z_0-9]{1,30}\.){0,6}[A-Z]\w{1,50}(?:Error|Exception): "
)
_STARTS_RECORD = re.compile(rf"\s{{0,16}}(?:{_RECORD}|\d{{1,6}}: |\[\d{{1,5}},|\(\w{{1,60}} pid=|\d{{1,3}}%\|)|\s*$")
_LOST_NEWLINE = re.compile(rf"(?<=[^\s:\])|]) {{1,8}}(?={_RECORD})|(?<=\)) (?=\[rank|[\w.]{{1,90}}Error: )")
_CPP_RECORD = re.compile(r"\.cpp:\d{1,5}\]|what\(\):|Watchdog caught")
_DIGITS = str.maketrans("123456789", "000000000")


def mend_paste(data: bytes) -> bytes:
    text = data.decode(errors="surrogateescape").translate(_TYPOGRAPHY).replace("\r\n", "\n")
    for entity, character in _ENTITIES.items():
        text = text.replace(entity, character)
    lines = _unwrap(text.split("\n"))
    only_line = sum(map(bool, lines)) == 1
    lines = [_LOST_NEWLINE.sub("\r", line) if only_line or len(line) > _FLATTENED_BYTES else line for line in lines]
    return "\n".join(lines).encode(errors="surrogateescape")


def _unwrap(lines: list[str]) -> list[str]:
    width = max(map(len, lines))
    full = sum(len(line) >= width - 1 for line in lines)
    nearly_full = sum(width - 12 <= len(line) < width - 1 for line in lines)
    cuts_words = full > nearly_full  # as a terminal does; mail and editors break between words
    mended: list[str] = []
    start = 0
    while start < len(lines):
        joined, end = lines[start], start + 1
        while end < min(len(lines), start + _MOST_PIECES) and _continues(joined, lines[end - 1], lines[end], width):
            joined += _glue(joined, lines[end], cuts_words and len(lines[end - 1]) != width - 1) + lines[end]
            end += 1
        mended += [joined] + [""] * (end - start - 1)
        start = end
    return mended


def _continues(joined: str, line: str, following: str, width: int) -> bool:
    if len(line) < _NARROWEST // 2 or _STARTS_RECORD.match(following):
        return False
    # Lines that start alike are two records under one prefix, or two steps.
    if joined[:6].translate(_DIGITS) == following[:6].translate(_DIGITS):
        return False
    next_word = following.split(" ", 1)[0]
    if _NARROWEST <= width <= _WIDEST and len(line) + len(next_word) >= width:
        return _has_message(joined + following) or _has_message(f"{joined} {following}") or "[rank" in joined
    # Where the width varies, PyTorch's own messages still show by their missing full stop that they go on.
    return not line.rstrip().endswith((".", ")", ":")) and "Watchdog" in joined and bool(_CPP_RECORD.search(joined))


def _glue(before: str, after: str, cuts_words: bool) -> str:
    if before.endswith(" ") or after.startswith(" "):
        return ""
    left = before[-60:].encode(errors="replace")
    for glue in ("", " ") if cuts_words else (" ", ""):
        hits = message_finder()[0].find_matches_as_indexes(left + (glue + after[:60]).encode(errors="replace"))
        if any(start < len(left) < end - len(glue) for _, start, end in hits):
            return glue
    in_fields = before.rfind("WorkNCCL(") > before.rfind("ran for")
    return "" if cuts_words or (in_fields and not before.endswith((",", ")", "ran", "for"))) else " "


def _has_message(text: str) -> bool:
    return "[E" in text or bool(message_finder()[0].find_matches_as_indexes(text.encode(errors="replace")))
