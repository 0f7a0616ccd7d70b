"""A real process's exit code, whether the daemon looks before or after its parent has reaped it."""

import os
import re
import subprocess
import sys

import pytest

from nccl_exporter.events.ranks import RankGone
from nccl_exporter.sources.ranks.processes import ProcessSource

KERNEL = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
RANK = """
import sys
open("/proc/self/comm", "w").write("pt_gloo_runloop")
print(flush=True)
sys.exit(int(input()))
"""


@pytest.mark.parametrize("code", [0, 3, -9])
@pytest.mark.parametrize("is_reaped", [False, True])
def test_the_code_is_read_wherever_the_kernel_still_has_it(code, is_reaped):
    source, events = ProcessSource("/proc"), []
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", RANK], env={"RANK": "0", "WORLD_SIZE": "2"}, **pipes) as rank:
        rank.stdout.readline()
        source.discover(events.append)
        if code < 0:
            rank.send_signal(-code)
        else:
            os.write(rank.stdin.fileno(), b"%d\n" % code)
        os.waitid(os.P_PID, rank.pid, os.WEXITED | os.WNOWAIT)
        if is_reaped:
            rank.wait()
        source.look(events.append)
    codes = [each.exit_code for each in events if isinstance(each, RankGone) and each.key.startswith(f"{rank.pid}@")]
    assert codes == [None if is_reaped and KERNEL < (6, 15) else code]
