"""What the checks work with: the daemon, jobs that have joined their group, and the time that is left."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from nccl_exporter.selftest.daemon import PrivateDaemon, Scrape
from nccl_exporter.selftest.jobs import Job
from nccl_exporter.selftest.machine import Machine
from nccl_probe.probe_parts.settings import TIMING, TIMING_REQUEST

_STARTS_WITHIN, _ANSWERS_WITHIN, _SHOWS_WITHIN = 90.0, 45.0, 25.0


class Failed(Exception):
    """The daemon's answer is wrong."""


class Skipped(Exception):
    """This machine does not allow the check."""


class OutOfTime(Exception):
    pass


class Joined(NamedTuple):
    job: Job
    gpu_uuids: list[str | None]  # by the ranks' own word


class Bench:
    def __init__(self, python: str, machine: Machine, daemon: PrivateDaemon, probe: Path, deadline: float) -> None:
        """`probe` is a folder that holds the probe. Jobs' folders are made beside it."""
        self.machine, self.daemon = machine, daemon
        self.backend = machine.backend  # once a job has run, the backend's own name, such as nccl2
        self._python, self._probe, self._deadline = python, probe, deadline

    def _patience(self, seconds: float) -> float:
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise OutOfTime
        return min(seconds, left)

    @property
    def is_out_of_time(self) -> bool:
        return time.monotonic() >= self._deadline

    @contextmanager
    def job(self, name: str, *, ranks: int = 0, probe: bool = True, timing: bool = False) -> Iterator[Joined]:
        path = os.pathsep.join(filter(None, (str(self._probe), os.environ.get("PYTHONPATH"))))
        env = {"PYTHONPATH": path} if probe else {"NCCL_EXPORTER_PROBE": "0"}
        env |= {TIMING_REQUEST: "1", TIMING: "1"} if timing else {}
        patience = self._patience(_STARTS_WITHIN)
        with Job(self._python, self._probe.with_name(f"selftest-{name}"), ranks or self.machine.ranks, env) as job:
            job.order("join", self.machine.backend, str(job.folder / "store"))
            answers = job.answers(patience)
            self.backend = answers[0]["backend"]
            yield Joined(job, [answer["uuid"] for answer in answers])

    def ask(self, job: Job, name: str, *arguments: object) -> list[Any]:
        job.order(name, *arguments)
        return self.answers(job)

    def answers(self, job: Job) -> list[Any]:
        return job.answers(self._patience(_ANSWERS_WITHIN))

    def expect(self, job: Job, objection: Callable[[Scrape], str | None]) -> Scrape:
        """Scrapes until there is no objection. If one lasts, the check has failed."""
        deadline = time.monotonic() + self._patience(_SHOWS_WITHIN)
        while problem := objection(scrape := self.daemon.scrape(job.name)):
            if time.monotonic() > deadline:
                raise Failed("; ".join([problem, *self._daemons_reasons(job)]))
            time.sleep(0.5)
        return scrape

    def _daemons_reasons(self, job: Job) -> list[str]:
        for seen in self.daemon.summary().jobs:
            if seen.training_job == job.name:
                return [*seen.unreadable_recorders, *seen.partial]
        return ["the daemon does not see the job"]
