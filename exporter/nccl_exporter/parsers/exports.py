"""Turns what a log service exports back into a log: the text of each entry, oldest first."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from time import time
from typing import Any, NamedTuple

import msgspec

from nccl_exporter.parsers.pastes import plain_characters
from nccl_exporter.parsers.progress import parse_progress
from nccl_exporter.parsers.stamps import first_stamp

# Google Cloud Logging, Grafana and Loki, CloudWatch, journald, Splunk, Elasticsearch and Datadog
_TEXT_KEYS = ("textPayload", "line", "message", "@message", "MESSAGE", "_raw", "log")
_TIME_KEYS = ("timestamp", "@timestamp", "time", "date", "_time", "__REALTIME_TIMESTAMP")
_INNER_KEYS = ("jsonPayload", "_source", "result", "attributes")
_STARTS_AS_A_LIST = re.compile(rb'\s*(?:\{\s*"(?:events|entries)"\s*:\s*)?\[\s*\{')
_OWN_FIGURE = re.compile(rb'(?:step|loss)": ?\d')
_SAMPLED_LINES, _SAMPLED_STEPS, _STAMP_WITHIN = 2000, 100, 400


class _Wrapped(msgspec.Struct):
    events: list[msgspec.Raw] = []
    entries: list[msgspec.Raw] = []


class _Entry(NamedTuple):
    line: int
    text: bytes
    time: float | None


class Export(NamedTuple):
    text: bytes
    lines: Sequence[int]  # where each line of the text stands in the file


def may_be_export(head: bytes) -> bool:
    return bool(_STARTS_AS_A_LIST.match(head)) or _is_newest_first(list(islice(_of_lines(head), _SAMPLED_LINES)))


def read_export(data: bytes) -> Export | None:
    """None for an ordinary log."""
    entries = _of_list(data)
    is_decoded = bool(entries) or any(map(_decode, data[:100_000].split(b"\n", 8)[:8]))
    if not is_decoded and not may_be_export(data):
        return None
    entries = entries or list(_of_lines(data))
    if _is_newest_first(entries[:_SAMPLED_LINES]):
        entries = _reversed(entries)
    elif not is_decoded:
        return None
    return Export(plain_characters(b"\n".join(entry.text for entry in entries)), [entry.line for entry in entries])


def _of_list(data: bytes) -> list[_Entry]:
    try:
        found = msgspec.json.decode(data, type=list[msgspec.Raw] | _Wrapped) if _STARTS_AS_A_LIST.match(data) else []
    except (ValueError, RecursionError):
        return []
    entries, line, at = [], 1, 0
    for record in map(bytes, found.events or found.entries if isinstance(found, _Wrapped) else found):
        start = data.index(record, at)
        line, at = line + data.count(b"\n", at, start), start
        if decoded := _decode(record):
            entries.append(_Entry(line, *decoded))
        line, at = line + record.count(b"\n"), start + len(record)
    return entries


def _of_lines(data: bytes) -> Iterator[_Entry]:
    for number, found in enumerate(re.finditer(rb"([^\n]*)\n?", data), 1):
        if (text := found[1]).strip():
            yield _Entry(number, *(_decode(text) or (text, _time_in(text))))


def _decode(record: bytes) -> tuple[bytes, float | None] | None:
    # The scanner reads Docker's records itself, and the figures in a job's own JSON.
    if not record.startswith(b"{") or record.startswith(b'{"log":"') or _OWN_FIGURE.search(record):
        return None
    try:
        fields: dict[str, Any] = msgspec.json.decode(record)
    except (ValueError, RecursionError):
        return None
    for inner in map(fields.get, _INNER_KEYS):
        fields = inner | fields if isinstance(inner, dict) else fields
    text = next((value for value in map(fields.get, _TEXT_KEYS) if isinstance(value, str)), None)
    stamp = next((str(fields[key]) for key in _TIME_KEYS if key in fields), None)
    if text is None or stamp is None:
        return None
    is_warning = str(fields.get("severity") or fields.get("level")).lower().startswith("warn")
    text = ("WARNING " if is_warning else "") + text.rstrip("\n").replace("\n", "\r")
    when = float(stamp) if re.fullmatch(r"\d{9,19}(?:\.\d{1,9})?", stamp) else _time_in(stamp.encode())
    return text.encode(), when


def _time_in(text: bytes) -> float | None:
    stamp = first_stamp(text, 0, _STAMP_WITHIN, time)
    return stamp[0] if stamp else None


def _is_newest_first(entries: list[_Entry]) -> bool:
    """By the times; where those tell nothing, by the tracebacks, and then by the steps."""
    rises, falls = _turns([entry.time for entry in entries if entry.time is not None])
    if rises + falls >= 3 or (falls and not rises and all(entry.time for entry in entries)):
        return falls > 4 * rises
    forward, backward = _tracebacks(entries)
    if forward or backward or rises:
        return not forward and not rises
    steps = (parse_progress(entry.text[-_STAMP_WITHIN:]) for entry in entries if b"loss" in entry.text)
    rises, falls = _turns([each.step for each in islice(steps, _SAMPLED_STEPS) if each and each.step is not None])
    return falls >= 3 and falls > 4 * rises


def _turns(values: Sequence[float]) -> tuple[int, int]:
    return sum(a < b for a, b in pairwise(values)), sum(a > b for a, b in pairwise(values))


def _tracebacks(entries: list[_Entry]) -> tuple[int, int]:
    """How many have their first frame below their title, and how many only above."""
    texts = [b"", *(entry.text for entry in entries), b""]
    titles = [at for at, text in enumerate(texts) if text.rstrip(b'\r ",').endswith(b"(most recent call last):")]
    forward = sum(b'File "' in texts[at + 1] for at in titles)
    return forward, sum(b'File "' in texts[at - 1] and b'File "' not in texts[at + 1] for at in titles)


def _reversed(entries: list[_Entry]) -> list[_Entry]:
    """An entry of several lines is dated on its first, and keeps its own order."""
    forward, backward = _tracebacks(entries)
    if forward <= backward:
        return entries[::-1]
    groups: list[list[_Entry]] = [[]]
    for entry in entries:
        if entry.time is not None:
            groups.append([])
        groups[-1].append(entry)
    return [entry for group in reversed(groups) for entry in group]
