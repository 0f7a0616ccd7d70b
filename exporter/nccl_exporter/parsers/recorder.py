"""Reads PyTorch's Flight Recorder dumps, as JSON or pickle, from schema 1.x to 2.10."""

import codecs
import json
import re
from pathlib import PurePath

import msgspec

from nccl_exporter import limits
from nccl_exporter.events.recorder import RecorderDump
from nccl_exporter.parsers.plain_pickle import load_plain_pickle
from nccl_exporter.parsers.recorder_summary import summarise

_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_TOP_KEYS = rb"pg_config|pg_status|comm_lib_version|nccl_comm_state|nccl_version"
_JSON = re.compile(rb'\s*\{\s*"(?:version|entries|%s)"' % _TOP_KEYS)
_TELLING_KEY = re.compile(rb"%s|seq_id|pg_id|record_id|profiling_name|(?s:entries.{0,32}frames)" % _TOP_KEYS)
_NAMED_RANK = re.compile(r"(?<!local_)(?<!local-)(?<!local)(?<!node_)rank[-_=. ]?(\d{1,9})(?!\d)", re.IGNORECASE)
# PyTorch appends the rank to a prefix of the user's choice.
_TRAILING_NUMBER = re.compile(r"(?<!\d)(\d{1,9})(?:\.[a-z]\w*)*$", re.IGNORECASE)
_OTHER_NUMBER = re.compile(r"(node|host|step|iter|job|pid|rank|\d-\d\d)[-_]?$", re.IGNORECASE)


def looks_like_dump(head: bytes) -> bool:
    """Judge by the start of a file; 4 KiB is enough."""
    if not _PICKLE.match(head):
        head = _as_utf8(head)
        if not _JSON.match(head):
            return False
    return _TELLING_KEY.search(head) is not None


def parse_dump(data: bytes, name: str) -> RecorderDump:
    """`name` is the file's path, which tells the rank. Anything but a sound dump is a ValueError."""
    if len(data) > limits.DUMP_BYTES:
        raise ValueError(f"the dump is larger than {limits.DUMP_BYTES // limits.MIB} MiB")
    document = load_plain_pickle(data) if _PICKLE.match(data) else _load_json(_as_utf8(data))
    return summarise(document, name, rank_in_name(name))


def rank_in_name(name: str) -> int | None:
    path = PurePath(name)
    numbers = _NAMED_RANK.findall(path.name) or _NAMED_RANK.findall(path.parent.name)
    if not numbers and (match := _TRAILING_NUMBER.search(path.name)):
        numbers = [] if _OTHER_NUMBER.search(path.name[: match.start()]) else [match[1]]
    return int(numbers[-1]) if numbers and int(numbers[-1]) < limits.RANKS_PER_JOB else None


def _as_utf8(data: bytes) -> bytes:
    encoding = json.detect_encoding(data)
    return data.removeprefix(codecs.BOM_UTF8) if "8" in encoding else data.decode(encoding, "replace").encode()


def _load_json(data: bytes) -> object:
    if data.count(b"[") + data.count(b"{") > limits.DUMP_OBJECTS or data.count(b",") > limits.DUMP_VALUES // 2:
        raise ValueError("the JSON holds too many values")
    try:
        return msgspec.json.decode(data)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"the JSON is cut short or damaged ({error})") from None
