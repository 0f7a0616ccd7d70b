"""The daemon's handle on one run of `child`."""

import contextlib
import importlib.util
import marshal
import os
import select
import subprocess
import sys
from pathlib import Path
from typing import Any

_DEFAULT_LIBRARY = "libnvidia-ml.so.1"
# A little longer than the child gives itself.
_EXIT_SECONDS = 3.0


class Reader:
    def __init__(self, library: str | None, interval: float) -> None:
        binding = importlib.util.find_spec("pynvml")
        if binding is None or binding.origin is None:
            raise OSError("cannot open NVML: the package nvidia-ml-py is not installed")
        if library and os.path.isdir(library):
            library = os.path.join(library, _DEFAULT_LIBRARY)
        script = Path(__file__).with_name("child.py")
        arguments = [os.path.dirname(binding.origin), library or _DEFAULT_LIBRARY, str(interval)]
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", str(script), *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for the daemon, which then stops the child gently
        )
        assert self._process.stdin
        assert self._process.stdout
        self._lifeline, self._messages = self._process.stdin, self._process.stdout
        self._poller = select.poll()
        self._poller.register(self._messages, select.POLLIN)
        self._unread = bytearray()

    def receive(self, timeout: float) -> list[tuple[str, Any]]:
        """The messages that arrive next, if any do in time. Raises OSError once the child has gone."""
        if not self._poller.poll(timeout * 1000):
            return []
        chunk = os.read(self._messages.fileno(), 65536)
        if not chunk:
            self.close()
            raise OSError(f"the NVML reader ended with status {self._process.returncode}")
        self._unread += chunk
        messages = []
        while len(self._unread) >= (end := 4 + int.from_bytes(self._unread[:4], "big")):
            messages.append(marshal.loads(self._unread[4:end]))
            del self._unread[:end]
        return messages

    def close(self) -> None:
        """Ask, then kill. A child that is stuck inside the driver survives both: see `alive`."""
        self._lifeline.close()
        self._messages.close()
        try:
            self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None
