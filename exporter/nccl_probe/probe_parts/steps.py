"""Counts training steps, by PyTorch's global optimizer hook. It is the probe's only code in the training thread."""

from __future__ import annotations

import sys
from collections import deque
from typing import Any

from .pristine import monotonic

# An optimizer that steps this often while the leading one does not has taken over from it.
_TAKES_OVER_AFTER = 32
_MOST_FOLLOWERS = 4096


class Steps:
    """Several optimizers may step in one step, and DeepSpeed steps one for each part of a model. The first leads."""

    def __init__(self) -> None:
        self.ends: deque[tuple[int, float]] = deque(maxlen=512)  # each step's number, and when it ended
        self.leaders = 0  # When it rises, a step may have come to mean something else.
        self.count = 0
        self._leader: object = None
        self._followers: dict[object, int] = {}  # their steps since the leader's last

    def install(self) -> None:
        is_compiling, note = sys.modules["torch"].compiler.is_compiling, self.note

        # torch.compile traces this. It must read no global, since Dynamo would try to import this module by name.
        def after_step(optimizer: Any, args: object, options: object) -> None:
            if not is_compiling():
                note(optimizer)

        sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(after_step)

    def note(self, optimizer: Any) -> None:
        key = id(optimizer), _first_parameter(optimizer)
        if key != self._leader:
            steps = self._followers[key] = self._followers.get(key, 0) + 1
            if self._leader and steps < _TAKES_OVER_AFTER and len(self._followers) < _MOST_FOLLOWERS:
                return
            self._leader = key
            self.leaders += 1
        self._followers.clear()
        self.count += 1
        self.ends.append((self.count, monotonic()))


def _first_parameter(optimizer: Any) -> int:
    try:
        for group in optimizer.param_groups:
            if group["params"]:
                return id(group["params"][0])
    except Exception:
        return 0  # Whatever an optimizer keeps there, its step must not fail.
    return 0
