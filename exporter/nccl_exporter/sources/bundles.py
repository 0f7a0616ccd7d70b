"""A bundle as a file: JSON, compressed if its name ends in `.gz`."""

import gzip
import os
import re
import stat
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import msgspec

from nccl_exporter import limits
from nccl_exporter.atomic_write import write_atomically
from nccl_exporter.inspection.formats import BUNDLE_FORMAT, BUNDLE_VERSION, Bundle, Versioned
from nccl_exporter.inspection.wire import decode_bundle_json, encode_bundle
from nccl_exporter.limits import KIB, MIB
from nccl_exporter.sources.inputs import Input, InputError, decoder_for, read_chunks

# A JSON tool may have put any key first.
_OPENING = re.compile(rb'\{\s*"(?:%s)"\s*:' % "|".join(Bundle.__struct_fields__).encode())
_OWN_WORDS = re.compile(rb'"format"\s*:\s*"%s|"blind_spots"\s*:' % BUNDLE_FORMAT.encode())
_AS_WRITTEN = b'{"format":"' + BUNDLE_FORMAT.encode()


def write_bundle(bundle: Bundle, path: str) -> None:
    """By rename, so that the name never holds half a bundle. Raises OSError."""
    data = encode_bundle(bundle)
    data = gzip.compress(data, 6) if path.endswith(".gz") else data
    if os.path.exists(path) and not stat.S_ISREG(os.stat(path).st_mode):
        Path(path).write_bytes(data)  # A rename would replace a device or a pipe.
        return
    write_atomically(Path(path).resolve(), data)


def looks_like_bundle(head: bytes) -> bool:
    if len(head) > 2 and _AS_WRITTEN.startswith(head):
        return True
    opening = _OPENING.search(head, 0, 4 * KIB)
    return opening is not None and _OWN_WORDS.search(head, opening.start(), 256 * KIB) is not None


def decode_bundle(chunks: Iterable[bytes]) -> Bundle:
    """What stands before its opening or after its last brace, such as the title and fence of a paste, is ignored."""
    data = bytearray()
    for chunk in chunks:
        data += chunk
        if len(data) > limits.BUNDLE_BYTES:
            raise InputError(f"a bundle is read up to {limits.BUNDLE_BYTES // MIB} MiB")
    opening = _OPENING.search(data)
    text = memoryview(data)[opening.start() if opening else 0 : data.rfind(b"}") + 1]
    try:
        if (version := msgspec.json.decode(text, type=Versioned).schema_version) > BUNDLE_VERSION:
            raise InputError(f"this bundle is of version {version}, which needs a newer nccl-exporter")
        return decode_bundle_json(text)
    except msgspec.ValidationError as error:
        raise InputError(f"this bundle is damaged, or is from a newer nccl-exporter: {error}") from None
    except (ValueError, msgspec.DecodeError, RecursionError):
        raise InputError("this bundle is cut off or damaged") from None


def read_bundle(path: str) -> Bundle:
    try:
        chunks = read_chunks(Input(path, None, named=True), lambda _: None)
        start = next(chunks, b"")
        chunks = decoder_for(start)(chain([start], chunks))
        if not looks_like_bundle(head := next(chunks, b"")):
            raise InputError("this is not a bundle; `inspect --save` writes one")
        return decode_bundle(chain([head], chunks))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
