"""What earlier releases wrote must still be read. Add to these when a format changes; never edit them."""

import zlib

from nccl_exporter.events.probe import Frame, Group, Pending, ProbeRecord, Stack, Timing, Work
from nccl_exporter.parsers.probe_record import parse_record

VERSION_1 = (
    b'{"pid":71,"start_ticks":900,"torch":"2.8.0","rank":2,"world_size":4,"env":{"LOCAL_RANK":"2"},'
    b'"rendezvous":"tcp://n1:29500","ray":false,"backend":"nccl","gpu_uuid":"GPU-1","written":50.5,"limit":null,'
    b'"progress":40.0,"pauses":[3.5],"communication_seconds":7.25,"timing_batch":3,'
    b'"groups":[{"name":"3@2","torch_name":"3","size":2,"enqueued":9,"completed":8}],'
    b'"timings":[["all_reduce",64,0.25,"watchdog_poll"]],"work":{"cpu_seconds":1.5,"io_bytes":10},'
    b'"stack":{"frames":[["train.py","main",17]],"words":["wait"],"blocked":true,"interpreting":false},'
    b'"pending":[{"op":"all_reduce","timeout":600.0,"group":"3@2","seq":9,"shape":"64 bytes"},{"op":"recv","peer":1}]}'
)


def test_a_record_of_wire_version_1_is_read_whole():
    header = b"nccl-probe 1 %d %08x\n" % (len(VERSION_1), zlib.crc32(VERSION_1))
    assert parse_record(header + VERSION_1) == ProbeRecord(
        pid=71,
        start_ticks=900,
        torch="2.8.0",
        rank=2,
        world_size=4,
        env={"LOCAL_RANK": "2"},
        rendezvous="tcp://n1:29500",
        backend="nccl",
        gpu_uuid="GPU-1",
        written=50.5,
        progress=40.0,
        pauses=(3.5,),
        communication_seconds=7.25,
        timing_batch=3,
        groups=(Group(name="3@2", torch_name="3", size=2, enqueued=9, completed=8),),
        timings=(Timing("all_reduce", 64, 0.25, "watchdog_poll"),),
        work=Work(cpu_seconds=1.5, io_bytes=10),
        stack=Stack(frames=(Frame("train.py", "main", 17),), words=("wait",), blocked=True),
        pending=(
            Pending(op="all_reduce", timeout=600, group="3@2", seq=9, shape="64 bytes"),
            Pending(op="recv", peer=1),
        ),
    )
