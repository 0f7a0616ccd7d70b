"""Reads the `error.json` that torchrun's `@record` decorator writes for a worker that raised."""

import msgspec


class _Extra(msgspec.Struct):
    py_callstack: str = ""


class _Message(msgspec.Struct):
    message: str
    extra: _Extra = msgspec.field(name="extraInfo")


class _ErrorFile(msgspec.Struct):
    message: _Message


def traceback_in(data: bytes) -> bytes | None:
    """The traceback as the worker would have printed it, all on line 1. None for any other content."""
    try:
        error = msgspec.json.decode(data, type=_ErrorFile).message
    except (ValueError, RecursionError):
        return None
    return f"{error.extra.py_callstack or 'Traceback (most recent call last):'}\n{error.message}".replace(
        "\n", "\r"
    ).encode()
