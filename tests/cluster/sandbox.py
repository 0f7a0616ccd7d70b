"""Runs a script as PID 1 of private namespaces, and moves the calling thread into its network."""

import contextlib
import ctypes
import os
import subprocess
from pathlib import Path

from lab.servers import wait_until

CGROUPS = Path("/sys/fs/cgroup")
CLONE_NEWNET = 0x40000000


def _join_network(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET) != 0:
        raise OSError(ctypes.get_errno(), "setns")


def cgroup_hierarchies():
    if (CGROUPS / "cgroup.controllers").exists():
        return [CGROUPS]
    return [folder for folder in CGROUPS.iterdir() if not folder.is_symlink() and (folder / "cgroup.procs").exists()]


def remove_cgroups(name):
    """They are all that outlives the namespaces."""
    for hierarchy in cgroup_hierarchies():
        for folder, _, _ in os.walk(hierarchy / name, topdown=False):
            wait_until(lambda folder=folder: os.rmdir(folder) is None, f"the removal of {folder}", 30)


class Sandbox:
    """The script gets `state` as its first argument, and creates the file `ready` in it."""

    def __init__(self, script, state, *arguments, env=None):
        self.state = state
        self._command = ["bash", Path(__file__).with_name(script), state, *arguments]
        self._env = env

    def __enter__(self):
        namespaces = ["--net", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
        output = self.state / "script.log"
        with contextlib.ExitStack() as stack:
            log = stack.enter_context(open(output, "wb"))
            # The parent-death signal ends everything even if the tests are killed.
            command = ["setpriv", "--pdeathsig=KILL", "unshare", *namespaces, *self._command]
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=self._env)
            stack.callback(process.wait)
            stack.callback(process.kill)
            wait_until(lambda: process.poll() is not None or (self.state / "ready").exists(), output.read_text, 300)
            assert process.poll() is None, output.read_text()
            self.pid = int(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text())
            stack.callback(_join_network, stack.enter_context(open("/proc/thread-self/ns/net")))
            _join_network(stack.enter_context(open(f"/proc/{self.pid}/ns/net")))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def path(self, path):
        """A path as the sandbox sees it."""
        return Path(f"/proc/{self.pid}/root{path}")

    def inside(self, *command):
        return ["nsenter", f"--target={self.pid}", "--mount", "--pid", "--uts", "--net", "--", *map(str, command)]
