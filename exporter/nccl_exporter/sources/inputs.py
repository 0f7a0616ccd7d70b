"""Opens what `analyze` is given: files, folders and standard input, compressed or in any common encoding."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any, NamedTuple

from nccl_exporter.limits import KIB, RANKS_PER_JOB

_CHUNK_BYTES = 256 * KIB
_DECOMPRESSORS: tuple[tuple[bytes, Callable[[IO[bytes]], Any]], ...] = (
    (b"\x1f\x8b", gzip.open),
    (b"BZh91AY", bz2.open),
    (b"\xfd7zXZ", lzma.open),
)
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_CONTROL_BYTES = bytes(set(range(1, 32)) - set(b"\a\b\t\n\f\r\x1b"))
# A run's folder also holds its code and data, which quote errors that never happened.
_NOT_LOGS = re.compile(
    r"\.(?:pyc?|ipynb|sh|sbatch|ya?ml|toml|md|rst|html|[ch]|cpp|cu|so|patch|diff|csv|pth?|ckpt|distcp|safetensors"
    r"|np[yz]|parquet|arrow|png|jpe?g)$|^(?:tokenizer|vocab|merges)\b|tfevents"
)


class InputError(Exception):
    """One input cannot be read, or not to its end. The message says why."""


class Input(NamedTuple):
    name: str
    size: int | None  # None for a pipe
    named: bool  # by the user, as opposed to found in a folder


def find_inputs(paths: Sequence[str]) -> list[Input]:
    """Each file once, those of a folder in natural order."""
    found: dict[object, Input] = {}
    for path in paths:
        if path == "-":
            found[path] = Input(path, None, named=True)
            continue
        try:
            for name in _walk(path) if os.path.isdir(path) else [path]:
                status = os.stat(name)
                size = status.st_size if os.path.isfile(name) else None
                found.setdefault((status.st_dev, status.st_ino), Input(name, size, named=name == path))
                if len(found) > RANKS_PER_JOB:
                    raise InputError(f"{path}: more than {RANKS_PER_JOB} files; name one job's folder")
        except OSError as error:
            raise InputError(f"{error.filename}: {error.strerror}") from None
    # An error file knows only its local rank, which means more once the logs beside it have been read.
    return sorted(found.values(), key=lambda source: source.name.endswith("error.json"))


def read_chunks(source: Input, advance: Callable[[int], None]) -> Iterator[bytes]:
    """The content, decompressed and as UTF-8. `advance` is told of the bytes read from the file itself."""
    try:
        with ExitStack() as stack:
            raw = sys.stdin.buffer if source.name == "-" else stack.enter_context(open(source.name, "rb"))
            stream: Any = io.BufferedReader(_Counted(raw, advance), _CHUNK_BYTES)
            magic = stream.peek(8)
            for signature, decompress in _DECOMPRESSORS:
                if magic.startswith(signature):
                    stream = stack.enter_context(decompress(stream))
            # `read1` hands over what it has before it meets the end of a file that was cut short.
            yield from _as_utf8(iter(partial(stream.read1, _CHUNK_BYTES), b""))
    except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile):
        raise InputError("the compressed data is cut short or damaged") from None
    except OSError as error:
        raise InputError(error.strerror or str(error)) from None


def why_not_text(head: bytes) -> str | None:
    if head.startswith((b"PK\x03\x04", b"\x28\xb5\x2f\xfd")) or head[257:262] == b"ustar":
        return "this is an archive; unpack it first"
    # NULs prove nothing: a crash or a truncation leaves runs of them in real logs.
    sample = head.replace(b"\0", b"")[: 8 * KIB]
    if len(sample) - len(sample.translate(None, _CONTROL_BYTES)) > len(sample) / 20:
        return "this is binary data, not a log or a Flight Recorder dump"
    return None


class _Counted(io.RawIOBase):
    def __init__(self, stream: IO[bytes], advance: Callable[[int], None]) -> None:
        self._stream = stream
        self._advance = advance

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(len(buffer))
        buffer[: len(data)] = data
        self._advance(len(data))
        return len(data)


def _walk(folder: str) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise error

    for parent, folders, files in os.walk(folder, onerror=refuse):
        folders[:] = sorted((name for name in folders if not name.startswith(".")), key=_natural)
        for name in sorted(files, key=_natural):
            path = Path(parent, name)
            if not name.startswith(".") and not _NOT_LOGS.search(name) and path.is_file():
                yield str(path)


def _natural(name: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _as_utf8(chunks: Iterator[bytes]) -> Iterator[bytes]:
    head = next(chunks, b"")
    encoding = _wide_encoding(head)
    if encoding is None:
        yield head.removeprefix(codecs.BOM_UTF8)
        yield from chunks
    else:
        yield from map(str.encode, codecs.iterdecode(chain([head], chunks), encoding, "replace"))


def _wide_encoding(head: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    sample = head[:512]
    even, odd = sample[::2].count(0), sample[1::2].count(0)
    if max(even, odd) > len(sample) / 4 and min(even, odd) < len(sample) / 50:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None
