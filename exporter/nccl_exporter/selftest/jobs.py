"""Starts a job's ranks in the user's Python, gives them orders, and ends them."""

import ctypes
import json
import os
import resource
import select
import shutil
import signal
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from nccl_exporter.text import printable

SCRIPT = "selftest_rank.py"
# A launcher's variables would make the ranks part of the user's own job, and ours would change what is tested.
# The last two would leave files behind.
_LEFT_OUT = ("TORCHELASTIC_", "MASTER_", "NCCL_EXPORTER_", "NCCL_DEBUG_FILE", "TORCH_NCCL_DEBUG_INFO_PIPE_FILE")
_KILL_SWITCH = "NCCL_EXPORTER_PROBE"
_SCRATCH_FOLDERS = ("TMPDIR", "XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH")
_DUMP_PREFIXES = ("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")
_PR_SET_PDEATHSIG = 1


def leave_nothing_behind() -> None:
    """For a child, before its exec. It must not outlive a selftest that is killed, nor write a core file."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


class JobError(Exception):
    """A rank ended or did not answer."""


class Job:
    def __init__(self, python: str, folder: Path, size: int, env: Mapping[str, str]) -> None:
        """The job's name is that of `folder`, which is made, and holds all that the job writes."""
        self.name, self.size, self.folder = f"{folder.name}-{os.getpid()}", size, folder
        self._python, self._env = python, env
        self._ranks: list[subprocess.Popen[bytes]] = []
        self._answers: list[int] = []
        self._log = folder / "job.log"

    def __enter__(self) -> Self:
        self.folder.mkdir()
        shutil.copy(Path(__file__).with_name("rank_script.py"), self.folder / SCRIPT)
        try:
            for number in range(self.size):
                self._start(number)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for rank in self._ranks:
            with suppress(ProcessLookupError):
                os.killpg(rank.pid, signal.SIGKILL)
        for rank in self._ranks:
            # A process whose driver hangs cannot be killed.
            with suppress(subprocess.TimeoutExpired):
                rank.communicate(timeout=5)
        for answers in self._answers:
            os.close(answers)

    def _start(self, number: int) -> None:
        answers, rank_end = os.pipe()
        self._answers.append(answers)
        with open(self._log, "ab") as log, open(rank_end, "wb"):
            rank = subprocess.Popen(
                [self._python, self.folder / SCRIPT, str(rank_end)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=self._environment(number),
                pass_fds=[rank_end],
                start_new_session=True,
                preexec_fn=leave_nothing_behind,
            )
        self._ranks.append(rank)

    def _environment(self, number: int) -> dict[str, str]:
        env = {
            name: value for name, value in os.environ.items() if name == _KILL_SWITCH or not name.startswith(_LEFT_OUT)
        }
        env |= dict.fromkeys(_SCRATCH_FOLDERS, str(self.folder))
        env |= dict.fromkeys(_DUMP_PREFIXES, str(self.folder / "trace_rank_"))
        env |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo")
        env |= dict.fromkeys(("RANK", "LOCAL_RANK"), str(number))
        env["NCCL_EXPORTER_PAGING"] = "false"  # A daemon that is installed on the node sees these jobs too.
        return env | {"WORLD_SIZE": str(self.size), "NCCL_EXPORTER_JOB": self.name, "OMP_NUM_THREADS": "1", **self._env}

    def order(self, name: str, *arguments: object) -> None:
        """Every rank calls that method of the script's `Rank`."""
        for rank in self._ranks:
            assert rank.stdin
            with suppress(BrokenPipeError):
                os.write(rank.stdin.fileno(), json.dumps([name, *arguments]).encode() + b"\n")

    def answers(self, patience: float) -> list[Any]:
        """Each rank's answer to the last order."""
        deadline = time.monotonic() + patience
        found: dict[int, Any] = {}
        while waiting := [each for each in self._answers if each not in found]:
            ready, _, _ = select.select(waiting, [], [], max(deadline - time.monotonic(), 0))
            if not ready:
                raise JobError(f"rank {self._answers.index(waiting[0])} gave no answer within {patience:.0f} s")
            for answers in ready:
                line = os.read(answers, select.PIPE_BUF)
                if not line:
                    raise JobError(f"rank {self._answers.index(answers)} ended: {self._last_words()}")
                found[answers] = json.loads(line)
        return [found[each] for each in self._answers]

    def wake(self, number: int) -> None:
        self._ranks[number].send_signal(signal.SIGUSR1)

    def _last_words(self) -> str:
        """The last line that tells of an error. A traceback may still be on its way, as the rank exits."""
        time.sleep(1)
        lines = self._log.read_text(errors="replace").strip().splitlines() or ["it printed nothing"]
        return printable(next((line for line in reversed(lines) if "Error" in line), lines[-1]).strip(), 300)
