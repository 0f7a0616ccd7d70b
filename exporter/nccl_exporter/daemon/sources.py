"""Builds the sources that the settings ask for, and keeps each running in a thread of its own."""

import threading
import time

from nccl_exporter.collectors import build_sources
from nccl_exporter.daemon.journal import log
from nccl_exporter.events.base import CollectorHealth, Emit
from nccl_exporter.live.snapshot import Snapshot
from nccl_exporter.settings import Settings
from nccl_exporter.sources.base import Focus, Source

_RESTART_AFTER = 5.0
_STOP_WITHIN = 5.0


class Sources:
    def __init__(self, settings: Settings) -> None:
        self._sources = build_sources(settings).values()
        self._stop = threading.Event()
        self._awaited: list[threading.Thread] = []

    def start(self, emit: Emit) -> None:
        for source in self._sources:
            # A daemon thread, so that one stuck on a mount or in a driver does not hold up the exit.
            thread = threading.Thread(target=self._keep_running, args=(source, emit), name=source.name, daemon=True)
            thread.start()
            if source.has_cleanup:
                self._awaited.append(thread)

    def _keep_running(self, source: Source, emit: Emit) -> None:
        last_failure = ""
        while not self._stop.is_set():
            try:
                source.run(emit, self._stop)
            except Exception as error:
                failure = f"{type(error).__name__}: {error}"
                if failure != last_failure:
                    log.exception("collector %s failed, and will start again", source.name)
                last_failure = failure
                emit(CollectorHealth(source.name, False, failure))
            self._stop.wait(_RESTART_AFTER)

    def steer(self, snapshot: Snapshot, calm_for: float) -> None:
        gpu_pids = {pid for gpu in snapshot.gpus.readings for pid in gpu.pids}
        focus = Focus(snapshot.quiet_ranks, gpu_pids, snapshot.stack_requests, calm_for)
        for source in self._sources:
            source.steer(focus)

    def stop(self) -> None:
        self._stop.set()
        deadline = time.monotonic() + _STOP_WITHIN
        for thread in self._awaited:
            thread.join(deadline - time.monotonic())
