"""One rank that puts the probe in an awkward spot. The argument names a case, and what it finds is printed as JSON."""

import ctypes
import json
import os
import pickle
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path
from unittest import mock

if sys.argv[1] == "gevent":
    from gevent import monkey

    monkey.patch_all()

import torch
import torch.distributed as dist

NATIVE = torch._C._distributed_c10d
GPUS = Path(os.environ.get("STANDIN_DIR", "/nonexistent"))
BACKEND = "nccl" if GPUS.exists() else "gloo"
DEVICE = torch.device("cuda", 2) if GPUS.exists() else torch.device("cpu")
CLONE_NEWUSER = 0x10000000
dumps = []


def watch_dumps():
    dump = NATIVE._dump_nccl_trace

    def noting(entries, *options):
        dumps.append("entries" if entries else "counters")
        return dump(entries, *options)

    NATIVE._dump_nccl_trace = noting


def join(**options):
    if DEVICE.type == "cuda":
        torch.cuda.set_device(DEVICE)
    dist.init_process_group(BACKEND, store=dist.HashStore(), rank=0, world_size=1, **options)


def reduce(count=10, **options):
    data = torch.ones(8, device=DEVICE)
    for _ in range(count):
        dist.all_reduce(data, **options)
    return options.get("async_op") or data[0].item()


def record():
    for descriptor in os.listdir("/proc/self/fd"):
        path = Path("/proc/self/fd", descriptor)
        if path.is_symlink() and "nccl-probe" in os.readlink(path):
            head, _, body = path.read_bytes().partition(b"\n")
            return json.loads(body[: int(head.split()[2])]) if head else {}
    return {}


def record_once(condition, meanwhile=lambda: None, seconds=30):
    """The first record that meets the condition, or the last that did not."""
    deadline = time.monotonic() + seconds
    while not ((found := record()) and condition(found)) and time.monotonic() < deadline:
        meanwhile()
        time.sleep(0.1)
    return found


def completed(found):
    return [group["completed"] for group in found["groups"]]


def longest_freeze(seconds):
    longest, end = 0.0, time.monotonic() + seconds
    while (before := time.monotonic()) < end:
        time.sleep(0.01)
        longest = max(longest, time.monotonic() - before)
    return longest


def blocked_driver():
    """A collective is unfinished, and event queries block for 12 s."""
    join()
    reduce(1000)
    record_once(lambda found: completed(found) == [1000])
    (GPUS / "network").touch()
    reduce(1, async_op=True)
    time.sleep(0.5)
    # Another process ends the fault, since this one may be frozen.
    (GPUS / "driver").touch()
    dumps.clear()
    subprocess.Popen(["sh", "-c", "sleep 12; rm driver"], cwd=GPUS)
    freeze = longest_freeze(10)
    during = {"freeze": freeze, "dumps": sorted(set(dumps)), "pending": record().get("pending")}
    after = record_once(lambda found: found.get("pending") and found["pending"][0]["op"] != "unknown")
    (GPUS / "network").unlink()
    return {**during, "pending_after": after["pending"]}


def calling_line():
    join()
    record_once(lambda found: found["progress"], reduce)
    before = set(sys.modules)
    (GPUS / "network").touch()
    reduce(1, async_op=True)
    frames = record_once(lambda found: found.get("pending"))["pending"][0]["frames"]
    (GPUS / "network").unlink()
    return {
        "callers": [function for file, function, _ in frames if file == __file__][:2],
        "imported": sorted(name for name in set(sys.modules) - before if name.startswith("torch")),
        "imports_lazily": "_inductor" not in vars(torch) and hasattr(torch, "_inductor"),
    }


def unsafe():
    """A pause with a collective unfinished, under the settings that the test has chosen."""
    if "PRETEND_ROCM" in os.environ:
        torch.version.hip = "6.4"
    join()
    record_once(lambda found: found["progress"], reduce)
    (GPUS / "network").touch()
    if "TORCH_DIST_USE_NCCL2" not in os.environ:
        reduce(1, async_op=True)
    found = record_once(lambda found: found.get("stack"))
    (GPUS / "network").unlink()
    return {"dumps": sorted(set(dumps)), "limit": found["limit"], "backend": found["backend"]}


def exit_after_destroying():
    join()
    record_once(lambda found: completed(found)[0], reduce)
    dumps.clear()
    dist.destroy_process_group()
    sys.modules["atexit"]._run_exitfuncs()
    return "entries" in dumps


def gevent():
    join()
    record_once(lambda found: found["progress"], reduce, seconds=8)
    found = record_once(lambda found: found.get("stack"), seconds=8)
    print(json.dumps([frame[1] for frame in found.get("stack", {}).get("frames", ())][-1:]), flush=True)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(5)


def before_any_group():
    """What importing torch leaves behind."""
    time.sleep(1)
    child = subprocess.run(
        ["sh", "-c", "true"],
        preexec_fn=lambda: (time.sleep(0.2), os.write(1, b"%d" % len(os.listdir("/proc/self/task")))),
        stdout=subprocess.PIPE,
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        os.waitpid(os.fork() or os._exit(0), 0)
    unshare = ctypes.CDLL(None).unshare
    unshared = subprocess.run(["true"], preexec_fn=lambda: os._exit(-unshare(CLONE_NEWUSER)))
    return {
        "threads": len(os.listdir("/proc/self/task")),
        "threads_in_child": int(child.stdout),
        "fork_warnings": len(caught),
        "unshare": unshared.returncode,
    }


def mocked_sleep():
    join()
    record_once(lambda found: found["progress"], reduce)
    pause = time.sleep
    with mock.patch("time.sleep") as sleep:
        pause(2)
    return sleep.call_count


def ring():
    if len(sys.argv) > 2:
        os.environ[sys.argv[2]] = "2500"
    join()
    reduce(3000)
    dump = NATIVE._dump_nccl_trace if BACKEND == "nccl" else NATIVE._dump_fr_trace
    return len(pickle.loads(dump(True, False, False))["entries"])


def long_ring():
    os.environ["TORCH_FR_BUFFER_SIZE"] = "20000"
    join()
    return completed(record_once(lambda found: completed(found)[0], reduce, seconds=12))[0] is not None


def made_again():
    join()
    record_once(lambda found: completed(found)[0], lambda: reduce(50))
    dist.destroy_process_group()
    join()
    reduce(7)
    return completed(record_once(lambda found: completed(found) == [7], seconds=15))


def contexts_everywhere():
    for index in range(torch.cuda.device_count()):
        torch.ones(1, device=f"cuda:{index}")
    join(**({"device_id": DEVICE} if sys.argv[2] == "bound" else {}))
    reduce()
    return record_once(lambda found: found.get("stack")).get("gpu_uuid")


def many_groups():
    join()
    last = [dist.new_group([0]) for _ in range(140)][-1]
    reduce(3, group=last)
    found = record_once(lambda found: 3 in completed(found), seconds=15)
    print(json.dumps(3 in completed(found)), flush=True)
    sys.stdin.read()


def execv():
    join()
    record_once(lambda found: completed(found)[0], lambda: reduce(100))
    print(flush=True)
    sys.stdin.readline()
    os.execv(sys.executable, [sys.executable, __file__, "after_execv"])


def after_execv():
    join()
    reduce(7)
    sys.stdin.read()


def timing():
    os.environ.update(word.split("=") for word in sys.argv[2:])
    join()
    reduce()
    time.sleep(0.5)
    timed = any(
        "duration_ms" in entry for entry in pickle.loads(NATIVE._dump_nccl_trace(True, False, False))["entries"]
    )
    return {"timed": timed, "notes": record_once(lambda found: found["progress"]).get("notes")}


if __name__ == "__main__":
    if BACKEND == "nccl":
        watch_dumps()
    print(json.dumps(globals()[sys.argv[1]]()), flush=True)
    os._exit(0)
