"""Whether the responder could record an incident now. If it cannot, an empty list is no sign of a quiet week."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

_KEPT_FOR, _PATIENCE = 30.0, 2.0
_MISSES_SHOWN_FOR = 86400.0


class Sight:
    def __init__(self, check: Callable[[], Awaitable[list[str]]], clock: Callable[[], float] = time.time) -> None:
        self._check, self._clock = check, clock
        self._checking: asyncio.Future[list[str]] | None = None
        self._checked_at = float("-inf")
        self._known: list[str] | None = None
        self._miss: tuple[float, str] | None = None

    def note_miss(self, reason: str) -> None:
        """Of a page that came, and was not recorded."""
        self._miss = self._clock(), reason

    @property
    def last_miss(self) -> tuple[float, str] | None:
        return self._miss if self._miss and self._clock() - self._miss[0] < _MISSES_SHOWN_FOR else None

    async def problems(self) -> list[str]:
        """A slow check goes on after the page has been served, and the next page shows its result."""
        if self._checking is None or (self._checking.done() and not 0 <= self._clock() - self._checked_at < _KEPT_FOR):
            self._checking = asyncio.ensure_future(self._check_and_keep())
        with suppress(TimeoutError):
            return await asyncio.wait_for(asyncio.shield(self._checking), _PATIENCE)
        return self._known or [f"Prometheus or the nodes have not answered within {_PATIENCE:g} s"]

    async def _check_and_keep(self) -> list[str]:
        self._known = await self._check()
        self._checked_at = self._clock()
        return self._known
