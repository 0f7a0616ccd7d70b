"""Mends a log that went through a terminal, a mail or a web form: wrapped lines, lost newlines, odd spaces.

The result has each line at its old number, so evidence still points into the file as it is.
"""

import re
from itertools import pairwise

from nccl_exporter.parsers.framing import without_colour
from nccl_exporter.parsers.literals import finders
from nccl_exporter.parsers.patterns.python import RAY_TRAIN_HEADER
from nccl_exporter.parsers.progress import parse_progress

_NARROWEST, _WIDEST = 40, 400
_MOST_PIECES = 64
_FLATTENED_BYTES = 1000
_TYPOGRAPHY = str.maketrans("\u00a0\u202f\u2018\u2019\u201c\u201d", "  ''\"\"", "\u200b\ufeff")
_ENTITIES = {"&lt;": "<", "&gt;": ">", "&quot;": '"', "&#39;": "'", "&#x27;": "'"}
_RECORD = (
    r"\[(?:rank|default)\d{1,7}\]:|\[[EWIF](?:\d{3,4} \d| \w{1,40}\.c)|[EWI]\d{4} \d\d:|\[?20\d\d-\d\d-\d\d[ T]\d"
    r"|Traceback \(|File \"|terminate called|what\(\):|frame #|(?:WARNING|ERROR|INFO)(?::| \d\d-)|(?:srun|slurmstepd): "
    r"|[\w.-]{1,64}:\d{1,9}:\d{1,9} \[|(?:[a-z_0-9]{1,30}\.){0,6}[A-Z]\w{1,50}(?:Error|Exception): "
)
# Runtimes and kernels write these with no prefix, so they never continue a rank's line.
_RAW = r"Memory access fault|HW Exception|Fatal Python error|Segmentation fault|DeepEP |\[FATAL\]|\S{1,200}\.cuh?:\d"
_LAUNCHERS_PREFIX = re.compile(
    r" {0,6}\d{1,6}: |\[\d{1,5},[\w:,.-]{1,80}\]<std(?:out|err)>:|\[(?:default|trainer|worker)\d{1,3}\]:"
    r"|\(\w{1,60} pid=\d{1,9}[^()]{0,60}\) |\[pod/[\w./-]{1,200}\] |[\w.-]{1,64} {1,20}\| |[a-z][\w.-]{0,62}\d: "
)
_STARTS_RECORD = re.compile(
    rf"\s{{0,16}}(?:{_RECORD}|{_RAW}|{RAY_TRAIN_HEADER}|\[\d{{1,5}},|\(\w{{1,60}} pid=|\d{{1,3}}%\|)|\s*$"
)
# A date starts a record, but not the one in Slurm's `CANCELLED AT`.
_LOST_NEWLINE = re.compile(rf"(?<=[^\s:\])|])(?<! AT) {{1,8}}(?={_RECORD})|(?<=\)) (?=\[rank|[\w.]{{1,90}}Error: )")
_WORKERS_PREFIX = re.compile(r"(?:\([\w.]{0,60} ?pid=[^()]{1,60}\) ){1,3}")
_UNFINISHED_FRAME = re.compile(r'File "[^"]{0,400}(?:",?(?: line(?: \d{1,7},(?: in)?)?)?)? ?$')
_PREFIXED = re.compile(r"\[rank\d|\[[EF][ \d]|[EW]\d{4} \d|ERROR|what\(\):|\d%\||NCCL WARN")
_WATCHDOG = re.compile(r"\] Watchdog|operation timeout|by watchdog at|Timeout at NCCL|Received a dump")
_ENDS_A_MESSAGE = re.compile(r"(?:\.|completed (?:NCCL )?work: -?\d{1,20})\s*$")
_LONGEST_WORD = 24
_TELLING_BYTES = 9  # a shorter literal spans two lines by chance
_DIGITS = str.maketrans("123456789", "000000000")


def plain_characters(data: bytes) -> bytes:
    text = data.decode(errors="surrogateescape").translate(_TYPOGRAPHY).replace("\r\n", "\n")
    for entity, character in _ENTITIES.items():
        text = text.replace(entity, character)
    return _bytes(text)


def mend_paste(data: bytes) -> bytes:
    lines = _unwrap(plain_characters(without_colour(data)).decode(errors="surrogateescape").split("\n"))
    only_line = sum(map(bool, lines)) == 1
    lines = [_with_lost_newlines(line) if only_line or _is_flattened(line) else line for line in lines]
    return _bytes("\n".join(line.rstrip(" \t") for line in lines))


def _with_lost_newlines(line: str) -> str:
    prefix = found[0] if (found := _WORKERS_PREFIX.match(line)) else ""
    return prefix + _LOST_NEWLINE.sub("\r", line[len(prefix) :])


def _is_flattened(line: str) -> bool:
    """A long string that a job printed, such as a model's answer, still has its newlines as escapes."""
    return len(line) > _FLATTENED_BYTES and ("\\n" not in line or "Traceback" in line or bool(_PREFIXED.search(line)))


def _unwrap(lines: list[str]) -> list[str]:
    width = _width(lines)
    full = sum(width - 1 <= len(line) <= width for line in lines)
    nearly_full = sum(width - 12 <= len(line) < width - 1 for line in lines)
    cuts_words = full > nearly_full  # as a terminal does; mail and editors break between words
    if sum(len(line) >= width * 3 // 4 for line in lines) < 2:
        width = 0  # some line is always the longest, which does not show that it was wrapped
    mended: list[str] = []
    start = 0
    while start < len(lines):
        joined, end = lines[start], start + 1
        label = found[0] if (found := _LAUNCHERS_PREFIX.match(joined)) else ""
        while end < min(len(lines), start + _MOST_PIECES):
            # The launcher's prefix is on every piece if the text was wrapped first, and on the first alone if not.
            piece = lines[end].removeprefix(label)
            if not _continues(joined.removeprefix(label), lines[end - 1], piece, width):
                break
            joined += _glue(joined, piece, cuts_words and len(lines[end - 1]) != width - 1) + piece
            end += 1
        mended += [joined] + [""] * (end - start - 1)
        start = end
    return mended


def _width(lines: list[str]) -> int:
    """That of the longest line. Where the watchdog's are plainly cut, far longer ones are of another paste."""
    cut = [
        len(line)
        for line, following in pairwise(lines)
        if "ProcessGroupNCCL.cpp" in line
        and not _STARTS_RECORD.match(following)
        and not _ENDS_A_MESSAGE.search(line)
        and _WATCHDOG.search(f"{line} {following}")
    ]
    return max(len(line) for line in lines if not cut or len(line) <= max(cut) + _LONGEST_WORD)


def _continues(joined: str, line: str, following: str, width: int) -> bool:
    if len(line) < _NARROWEST // 2 or _STARTS_RECORD.match(following) or _LAUNCHERS_PREFIX.match(following):
        return False
    # Lines that start alike are two records under one prefix, or two steps.
    if joined[:6].translate(_DIGITS) == following[:6].translate(_DIGITS):
        return False
    if _UNFINISHED_FRAME.search(joined) or _cuts_message(line, "", following) or _cuts_message(line, " ", following):
        return True
    if (
        finders().messages.find(_bytes(following))
        and not finders().messages.find(_bytes(joined))
        and _is_routine(joined)
    ):
        return False
    if max(_NARROWEST, len(line)) <= width <= _WIDEST and len(line) + len(following.split(" ", 1)[0]) >= width - 1:
        return bool(_PREFIXED.search(joined) or finders().messages.find(_bytes(joined + following)))
    # Where the width varies, a timeout still shows by its missing full stop that it goes on.
    return not line.rstrip().endswith(".") and bool(_WATCHDOG.search(joined))


def _is_routine(line: str) -> bool:
    """A message below such a line is another record, and perhaps another rank's."""
    return "INFO" in line or parse_progress(_bytes(line)) is not None


def _glue(before: str, after: str, cuts_words: bool) -> str:
    if before.endswith(" ") or after.startswith(" "):
        return ""
    for glue in ("", " "):
        if _cuts_message(before, glue, after):
            return glue
    in_fields = before.rfind("WorkNCCL(") > before.rfind(") ran") and not before.endswith((",", ")"))
    return "" if cuts_words or in_fields or (before[-1].isdigit() and after[0].isdigit()) else " "


def _cuts_message(before: str, glue: str, after: str) -> bool:
    left = _bytes(before[-60:])
    hits = finders().messages.find(left + _bytes(glue + after[:60]))
    return any(start < len(left) < end and end - start > _TELLING_BYTES for _, start, end in hits)


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
