"""Counts what the log source cannot read, and remembers what blinds it now."""

from collections.abc import Hashable

from nccl_exporter.events.base import Dropped, Emit
from nccl_exporter.text import printable

COLLECTOR = "logs"

_EXPLANATIONS = {
    "binary": "holds binary data",
    "not_utf8": "is not UTF-8; undecodable bytes are ignored",
    "overlong_line": "has lines over the length limit",
    "not_a_file": "is not a regular file",
    "unsafe_link": "is a link out of the watched folder, and is not followed",
    "too_many_files": "is not followed: the limit on open logs is reached",
    "too_many_folders": "is not searched in full: it has too many folders",
    "parser_error": "made the parser fail; a part of it is skipped",
    "truncated": "was truncated before it had been read to its end",
}


class Reports:
    """Safe to use from any thread."""

    def __init__(self, emit: Emit) -> None:
        self.emit = emit
        self._problems: dict[Hashable, str] = {}

    def dropped(self, reason: str, path: str, count: int = 1) -> None:
        self.emit(Dropped(COLLECTOR, reason, count, _explain(reason, path)))

    def unreadable(self, key: Hashable, path: str, error: OSError) -> None:
        """Counted once, and a problem until `key` is cleared."""
        detail = f"cannot read {printable(path, 300)}: {error.strerror}"
        if key not in self._problems:
            self.emit(Dropped(COLLECTOR, "unreadable", 1, detail))
        self._problems[key] = detail

    def blind(self, key: Hashable, reason: str, path: str) -> None:
        self._problems[key] = _explain(reason, path)

    def clear(self, key: Hashable) -> None:
        self._problems.pop(key, None)

    def problems(self) -> list[str]:
        return list(self._problems.copy().values())


def _explain(reason: str, path: str) -> str:
    return f"{printable(path, 300)} {_EXPLANATIONS[reason]}"
