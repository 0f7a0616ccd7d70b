"""Writes a file so that its name never holds a part of it."""

import os
from pathlib import Path


def write_atomically(target: Path, data: bytes) -> None:
    scratch = target.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        with scratch.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)
