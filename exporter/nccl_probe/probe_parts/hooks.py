"""All that the probe has the job's own threads run."""

from __future__ import annotations

from contextlib import suppress

from .garbage import GarbageClock
from .steps import Steps


class Hooks:
    def __init__(self) -> None:
        self.steps, self.garbage = Steps(), GarbageClock()
        self._is_installed = False

    def install(self) -> None:
        """In the thread that makes a group, which is then in no optimizer's step. An old PyTorch has no such hook."""
        if not self._is_installed:
            self._is_installed = True
            self.garbage.install()
            with suppress(Exception):
                self.steps.install()
