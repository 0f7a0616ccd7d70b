"""Reads PyTorch's Flight Recorder dumps, as JSON or pickle, from schema 1.x to 2.10."""

import io
import pickle
import re
from pathlib import PurePath
from typing import NoReturn

import msgspec

from nccl_exporter import limits
from nccl_exporter.events.recorder import RecorderDump
from nccl_exporter.parsers.recorder_summary import summarise

_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_TOP_KEYS = rb"pg_config|pg_status|comm_lib_version|nccl_comm_state|nccl_version"
_JSON = re.compile(rb'\s*\{\s*"(?:version|entries|%s)"' % _TOP_KEYS)
_TELLING_KEY = re.compile(rb"%s|seq_id|pg_id|record_id|profiling_name|(?s:entries.{0,32}frames)" % _TOP_KEYS)
_NAMED_RANK = re.compile(r"(?<!local_)(?<!local-)(?<!local)(?<!node_)rank[-_=. ]?(\d{1,9})(?!\d)", re.IGNORECASE)
# PyTorch appends the rank to a prefix of the user's choice.
_TRAILING_NUMBER = re.compile(r"(?<!\d)(\d{1,9})(?:\.[a-z]\w*)*$", re.IGNORECASE)
_OTHER_NUMBER = re.compile(r"(node|host|step|iter|job|pid|rank|\d-\d\d)[-_]?$", re.IGNORECASE)


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise ValueError("the pickle refers to Python code, which a dump never does")


def is_pickle(head: bytes) -> bool:
    return _PICKLE.match(head) is not None


def looks_like_dump(head: bytes) -> bool:
    """Judge by the start of a pickle or of UTF-8; 4 KiB is enough."""
    return bool((is_pickle(head) or _JSON.match(head)) and _TELLING_KEY.search(head))


def parse_dump(data: bytes, name: str) -> RecorderDump:
    """`name` is the file's path, which tells the rank. A damaged dump is a ValueError.

    A hostile pickle can still exhaust or crash the process, so a user's files go through `sources.dump_pool`.
    """
    document = _load_pickle(data) if is_pickle(data) else _load_json(data)
    return summarise(document, name, rank_in_name(name))


def rank_in_name(name: str) -> int | None:
    path = PurePath(name)
    numbers = _NAMED_RANK.findall(path.name) or _NAMED_RANK.findall(path.parent.name)
    if not numbers and (match := _TRAILING_NUMBER.search(path.name)):
        numbers = [] if _OTHER_NUMBER.search(path.name[: match.start()]) else [match[1]]
    return int(numbers[-1]) if numbers and int(numbers[-1]) < limits.RANKS_PER_JOB else None


def _load_pickle(data: bytes) -> object:
    try:
        return _PlainUnpickler(io.BytesIO(data)).load()
    except (pickle.UnpicklingError, EOFError, UnicodeError, TypeError, AttributeError, LookupError, OverflowError):
        raise ValueError("the pickle is cut short or damaged") from None


def _load_json(data: bytes) -> object:
    try:
        return msgspec.json.decode(data)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"the JSON is cut short or damaged ({error})") from None
