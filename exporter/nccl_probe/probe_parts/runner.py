"""Starts the probe's thread when the job makes a process group, and sees to it at a fork and at exit.

A group has threads of its own, so a program that had none is never given one.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import atexit
import functools
import os
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Callable

from .hooks import Hooks
from .naming import THREAD_NAME, name_thread
from .pristine import MAIN_THREAD, allocate_lock, get_ident, start_new_thread, switched_on
from .settings import Settings

if TYPE_CHECKING:
    from .loop import Loop

# `init_process_group` calls these helpers. Both return at once, so a wrapper shows in no stack or traceback.
HOOKS = ("_process_group_name", "_update_default_pg")


def quietly(action: Callable[[], object]) -> None:
    with suppress(Exception):
        action()


class Runner:
    def __init__(self, c10d: Any) -> None:
        self._c10d = c10d
        self._settings = Settings()
        self._hooks = Hooks()
        self._main_thread = MAIN_THREAD
        self._loop: Loop | None = None
        self._may_start = allocate_lock()
        self._exiting = False

    def install(self) -> None:
        atexit.register(quietly, self._at_exit)
        os.register_at_fork(after_in_child=lambda: quietly(self._in_child))
        hooks = [name for name in HOOKS if hasattr(self._c10d, name)]
        for name in hooks:
            setattr(self._c10d, name, self._announcing(getattr(self._c10d, name)))
        if not hooks:
            self._start()

    def _announcing(self, helper: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(helper)
        def announce(*args: object, **options: object) -> object:
            quietly(self._start)
            return helper(*args, **options)

        return announce

    def _start(self) -> None:
        if switched_on() and not self._exiting:
            quietly(self._settings.apply)
            self._hooks.install()
            if self._may_start.acquire(blocking=False):
                # A bare thread is not listed by `threading`, and the interpreter does not wait for it.
                start_new_thread(quietly, (self._run,))

    def _run(self) -> None:
        # A signal delivered to this thread would not interrupt a system call of the main thread.
        _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        # The daemon reads a new thread's name only twice, and on a crowded node the next import can take longer.
        name_thread(THREAD_NAME)
        from .loop import Loop

        self._loop = Loop(self._c10d, self._settings, self._main_thread, self._hooks)
        if not self._exiting:
            self._loop.run()

    def _in_child(self) -> None:
        loop, self._loop, self._main_thread = self._loop, None, get_ident()
        self._may_start = allocate_lock()
        # A rank's child is a DataLoader worker or the like. Any other child may yet become a rank.
        if self._c10d.is_initialized():
            self._may_start.acquire()
        if loop:
            loop.publisher.forget()

    def _at_exit(self) -> None:
        self._exiting = True
        if self._loop:
            self._loop.finish()
