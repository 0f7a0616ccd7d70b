import pytest

from nccl_exporter.parsers.kernel_records import KernelMessages, Record, parse_record

UUID = "GPU-0a1b2c3d-0000-4000-8000-00000000abcd"


def parse(*messages, seconds_apart=0.1):
    parser = KernelMessages()
    events = [parser.parse(message, position * seconds_apart) for position, message in enumerate(messages)]
    return [event for event in events if event]


def killed(pid, prefix="Memory cgroup out of memory: "):
    return f"{prefix}Killed process {pid} (python) total-vm:9000kB, anon-rss:8000kB, file-rss:0kB, shmem-rss:0kB"


def summary(pid, cgroup):
    return f"oom-kill:constraint=CONSTRAINT_MEMCG,nodemask=(null),cpuset=a,mems_allowed=0-1,oom_memcg=/kubepods,task_memcg={cgroup},task=python,pid={pid},uid=1000"


@pytest.mark.parametrize(
    ("line", "record"),
    [
        (b"4,812,5250000,-;a; b", Record(812, 5.25, "a; b")),
        (b"4,812,5250000,-,caller=T77;\xff\r", Record(812, 5.25, "\ufffd")),
        (b" SUBSYSTEM=pci", None),
        (b"", None),
    ],
)
def test_records(line, record):
    assert parse_record(line) == record


@pytest.mark.parametrize(
    ("message", "address", "code", "severity"),
    [
        (
            "Xid (PCI:0000:9b:00): 48, pid=7, name=python, An uncorrectable double bit error",
            "0000:9b:00",
            48,
            "critical",
        ),
        ("Xid (PCI:0000:9b:00): 119, pid='<unknown>', name=<unknown>, Timeout after 6s", "0000:9b:00", 119, "critical"),
        ("Xid (0000:9B:00): 31, Ch 00000008", "0000:9b:00", 31, "application"),
        ("Xid (PCI:0000:9b:00 GPU-I:01 GPU-CI:00): 94, Contained", "0000:9b:00", 94, "warning"),
        ("Xid (PCI:0000:9b:00): 45, Ch 00000001 caused by previous Xid 79", "0000:9b:00", 45, "info"),
        ("Xid (PCI:0009:01:00): 149, NETIR Fatal XC0 i0 Link 00 (0x0)", "0009:01:00", 149, "critical"),
        ("Xid (PCI:0009:01:00): 145, RLW Nonfatal XC0 i0 Link 00 (0x0)", "0009:01:00", 145, "warning"),
        ("Xid (PCI:0009:01:00): 145, pid=7, name=a Fatal b, RLW Nonfatal XC0", "0009:01:00", 145, "warning"),
        (
            "Xid (PCI:0009:01:00): 154, GPU recovery action changed from 0x0 (None) to 0x4 (Drain and Reset)",
            "0009:01:00",
            154,
            "critical",
        ),
        (
            "Xid (PCI:0009:01:00): 154, GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)",
            "0009:01:00",
            154,
            "info",
        ),
        ("GPU 0000:18:00.0: GPU has fallen off the bus.", "0000:18:00", 79, "critical"),
    ],
)
def test_xid_lines(message, address, code, severity):
    (event,) = parse(f"NVRM: {message}")
    assert (event.pci_bus_id, event.xid, event.severity) == (address, code, severity)


def test_falling_off_the_bus_is_one_error_and_carries_the_uuid():
    lines = [
        f"NVRM: GPU at PCI:0000:18:00: {UUID}",
        "NVRM: Xid (PCI:0000:18:00): 79, GPU has fallen off the bus.",
        "NVRM: GPU 0000:18:00.0: GPU has fallen off the bus.",
    ]
    assert [(event.xid, event.uuid) for event in parse(*lines)] == [(79, UUID)]
    assert len(parse(*lines, seconds_apart=60)) == 2


def test_text_quoted_inside_another_message_is_not_an_event():
    assert parse('audit: name="NVRM: Xid (PCI:0000:18:00): 79, x"', "app[7]: Killed process 7 (x)") == []


def test_each_oom_victim_counts_once_with_its_cgroup():
    events = parse(
        killed(5, prefix="Out of memory: "),
        summary(7, "/kubepods/pod1/c"),
        killed(7),
        "Tasks in /kubepods/pod1 are going to be killed due to memory.oom.group set",
        killed(6),
        killed(7),
        "oom_reaper: reaped process 7 (python), now anon-rss:0kB",
    )
    assert [(event.pid, event.cgroup) for event in events] == [(5, ""), (7, "/kubepods/pod1/c"), (6, "/kubepods/pod1")]


def test_an_old_kernel_says_kill_and_then_killed():
    assert [event.pid for event in parse("Out of memory: Kill process 9 (python) score 900", killed(9, prefix=""))] == [
        9
    ]
