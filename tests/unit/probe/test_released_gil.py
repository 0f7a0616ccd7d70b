"""When the probe may call PyTorch's C++ itself. tests/drills/test_lone_rank.py has the call."""

import sys
from types import SimpleNamespace

import pytest

from nccl_probe.probe_parts import released_gil

LIMITS = "Max data size             {}     unlimited  bytes\nMax address space         {}    unlimited   bytes\n"


@pytest.mark.parametrize(
    ("overcommit", "limits", "expected"),
    [
        ("0", LIMITS.format("unlimited", "unlimited"), False),
        ("1", LIMITS.format("unlimited", "unlimited"), False),
        ("2", LIMITS.format("unlimited", "unlimited"), True),
        ("0", LIMITS.format(2**40, "unlimited"), True),
        ("0", LIMITS.format("unlimited", 2**40), True),
        ("0", "", True),
        (None, LIMITS.format("unlimited", "unlimited"), True),
    ],
)
def test_memory_may_be_refused_unless_proc_shows_that_nothing_limits_it(tmp_path, overcommit, limits, expected):
    for folder in ("self", "sys/vm"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "self/limits").write_text(limits)
    if overcommit:
        (tmp_path / "sys/vm/overcommit_memory").write_text(overcommit + "\n")
    assert released_gil.may_be_refused_memory(str(tmp_path)) == expected


@pytest.fixture
def is_direct(monkeypatch):
    def is_direct(version="2.16.0+cu132", binding=len, machine="x86_64"):
        monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(__version__=version, __path__=["/nonexistent"]))
        monkeypatch.setitem(released_gil._FUNCTIONS, (binding.__name__, False), ("libtorch_cpu.so", "dump"))
        monkeypatch.setattr(released_gil.os, "uname", lambda: SimpleNamespace(machine=machine))
        return released_gil.with_released_gil(binding) is not binding

    return is_direct


@pytest.mark.parametrize(
    "change",
    [
        *({"version": each} for each in ("2.13.0+cpu", "2.17.0+cu132", "2.16.0a0+b1.nv27.01", "2.16.0+rocm7.2")),
        {"binding": lambda *_: b""},
        {"machine": "aarch64"},
    ],
)
def test_anything_unfamiliar_leaves_the_binding_in_use(is_direct, monkeypatch, change):
    monkeypatch.setattr(released_gil, "_DirectDump", lambda *_: object())
    assert (is_direct(), is_direct(**change)) == (True, False)


def test_a_library_that_is_not_loaded_leaves_the_binding_in_use(is_direct):
    assert not is_direct()
