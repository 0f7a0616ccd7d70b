"""NVML's pids for a daemon in a container that watches the host's procfs, on made-up folders."""

import os

from nccl_exporter.sources.pids import Pids
from nccl_exporter.sources.procfs import Procfs


def add(root, *pids, namespace="pid:[1]", flags=0):
    """`pids` are the process's numbers from this procfs's namespace inwards. All start in the same tick."""
    folder = root / str(pids[0])
    (folder / "ns").mkdir(parents=True)
    (folder / "ns/pid").symlink_to(namespace)
    (folder / "stat").write_text(f"{pids[0]} (python) S 1 0 0 0 0 {flags} " + "0 " * 12 + "500 0\n")
    (folder / "status").write_text(f"Name:\tpython\nNSpid:\t{' '.join(map(str, pids))}\n")


def test_a_number_is_taken_only_where_it_can_mean_one_process(tmp_path):
    host, own, base = tmp_path / "host", tmp_path / "own", os.getpid() + 2
    inside, outside, both, neither = range(base + 1, base + 5)
    add(own, os.getpid(), namespace="pid:[2]")
    (own / "self").symlink_to(str(os.getpid()))
    add(host, 2, flags=0x00200000)
    for pid in (inside, both):
        add(own, pid, namespace="pid:[2]"), add(host, pid + 100, pid, namespace="pid:[2]")
    add(host, inside + 200, inside, namespace="pid:[3]")
    add(host, outside), add(host, both)
    pids = Pids(Procfs(str(host)), Procfs(str(own)))
    assert pids.from_driver([inside, outside, both, neither]) == {inside: inside + 100, outside: outside}
