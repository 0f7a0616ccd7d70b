"""What a Python frame says about a thread. The daemon reads py-spy's stacks by the same lists."""

from __future__ import annotations

import re
from typing import Sequence, Tuple

COMMUNICATION_FILES = (
    "torch/distributed/distributed_c10d.py",
    "torch/distributed/_functional_collectives.py",
    "torch/distributed/rendezvous.py",
    "torch/distributed/utils.py",
    "torch/futures/__init__.py",
    "torch/nn/parallel/distributed.py",
)
# A functional collective reaches the backend through these, and so does any other operator. The caller tells which.
DISPATCHER_FILES = ("torch/_ops.py", "torch/_library/autograd.py")
# Waits in the standard library have Python frames of their own, so any other `wait` is a Work's or a store's.
STANDARD_WAITS = ("/threading.py", "/synchronize.py", "/connection.py")
SOCKET_WORDS = ("recv", "recv_into", "send", "sendall", "connect", "select", "poll")
TELLING_WORDS = ("wait", "wait_tensor", "sleep", "acquire", *SOCKET_WORDS)
# Two more words. The line's last call is `get`, as of a queue written in C; it sleeps in a loop that polls.
GET, POLLING = "get", "polling"
POLLED_NAMES = ("exists", "isfile", "isdir", "is_file", "is_dir", "listdir", "glob", "stat", "access")
# A loop that asks only these waits for time to pass, or for a thread of its own.
NO_ANSWERS = ("time", "monotonic", "perf_counter", "now", "is_set")
TRAINING_FILES = (*COMMUNICATION_FILES, "torch/autograd/__init__.py", "torch/optim/optimizer.py")

_INSTALLED = re.compile(r"/(?:site|dist)-packages/([^/]+)")
_STANDARD = re.compile(r"/lib(?:64)?/python3\.\d+t?/|^<frozen ")
# Inductor files its code under the next two letters of its hash. A console script only calls an installed package.
_GENERATED = re.compile(r"/torchinductor_|/([a-z2-7]{2})/c\1[a-z2-7]{4,}\.py$|^<|/bin/[^/.]+$")
_JOINS = ("join", "_shutdown", "result")

Place = Tuple[str, str]  # a frame's file and function


def package_of(file: str) -> str | None:
    found = _INSTALLED.search(file)
    return found[1] if found else None


def is_standard(file: str) -> bool:
    return package_of(file) is None and _STANDARD.search(file) is not None


def is_generated(file: str) -> bool:
    return _GENERATED.search(file) is not None and file != "<stdin>"


def is_own(file: str) -> bool:
    """Whether the job's authors wrote it."""
    # Ray's compiled frames carry the paths of their sources.
    return not (
        package_of(file) or is_standard(file) or is_generated(file) or "/torch/" in file or file.endswith(".pyx")
    )


def likely_trainer(stacks: Sequence[Sequence[Place]]) -> int:
    """Which thread runs the training loop, by one look. The main thread and innermost frames come first."""

    def claim(index: int) -> tuple[bool, int]:
        files = [file for file, _ in stacks[index]]
        return any(file.endswith(TRAINING_FILES) for file in files), len(files)

    with_own = [index for index, stack in enumerate(stacks) if any(is_own(file) for file, _ in stack)]
    only_joins = any(is_standard(file) and function in _JOINS for file, function in stacks[0][:2])
    if claim(0)[0] or (0 in with_own and not only_joins):
        return 0
    return max((index for index in with_own if index), key=claim, default=0)
