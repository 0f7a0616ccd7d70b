"""One rank that puts the probe in an awkward spot. The argument names a case, and what it finds is printed as JSON."""

import contextlib
import ctypes
import functools
import gc
import json
import os
import pickle
import resource
import select
import signal
import subprocess
import sys
import threading
import time
import warnings
from datetime import timedelta
from pathlib import Path
from unittest import mock

if sys.argv[1] == "gevent":
    from gevent import monkey

    monkey.patch_all()

import torch
import torch.distributed as dist

NATIVE = torch._C._distributed_c10d
GPUS = Path(os.environ.get("STANDIN_DIR", "/nonexistent"))
BACKEND = os.environ["LONE_RANK_BACKEND"]
DEVICE = torch.device("cuda", 2 % torch.cuda.device_count()) if BACKEND == "nccl" else torch.device("cpu")
CLONE_NEWUSER = 0x10000000
dumps = []


def watch_dumps(name):
    dump = getattr(NATIVE, name, None)

    def noting(entries, *options, **more):
        dumps.append("entries" if entries else "counters")
        return dump(entries, *options, **more)

    if dump:
        setattr(NATIVE, name, noting)


def recorded_entries():
    name = dist.group.WORLD._get_backend(DEVICE).name()
    options = {"backend": name} if name not in ("nccl", "gloo") else {}
    dump = NATIVE._dump_nccl_trace if name == "nccl" else functools.partial(NATIVE._dump_fr_trace, **options)
    return pickle.loads(dump(True, False, False))["entries"]


def join(backend=BACKEND, **options):
    if DEVICE.type == "cuda":
        torch.cuda.set_device(DEVICE)
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, **options)


def reduce(count=10, **options):
    data = torch.ones(8, device=DEVICE)
    for _ in range(count):
        dist.all_reduce(data, **options)
    return options.get("async_op") or data[0].item()


def record():
    for descriptor in os.listdir("/proc/self/fd"):
        path = Path("/proc/self/fd", descriptor)
        with contextlib.suppress(FileNotFoundError):  # Another thread has closed it.
            if "nccl-probe" in os.readlink(path):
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
    during["unwatched"] = record().get("unwatched")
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
    return len(recorded_entries())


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


def alone_in_a_world_of_two():
    """Its peer never comes."""
    options = {"store": dist.HashStore(), "rank": 1, "world_size": 2, "timeout": timedelta(hours=2)}
    threading.Thread(target=dist.init_process_group, args=(BACKEND,), kwargs=options, daemon=True).start()
    found = record_once(lambda found: found.get("pending"))
    return {key: found.get(key) for key in ("rank", "world_size", "backend", "progress", "pending")}


def two_backends():
    join("cpu:gloo,cuda:nccl")
    for _ in range(10):
        dist.all_reduce(torch.ones(8))
        reduce(3)
    found = record_once(lambda found: found.get("stack"))
    return {group["name"]: group["completed"] for group in found["groups"]}


def call_that_raises():
    """The hook never retires it."""
    join()
    reduce(5)
    with contextlib.suppress(ValueError, RuntimeError):
        dist.all_to_all_single(torch.ones(6, device=DEVICE), torch.ones(3, 2, device=DEVICE).t())
    reduce(5)
    return record_once(lambda found: found.get("stack"))["pending"]


def own_backend():
    """One from outside PyTorch, which does not tell when its operations end."""

    class Done(dist.Work):
        def wait(self, *_):
            return True

    class Own(NATIVE.Backend):
        def getBackendName(self):
            return "own"

        def allreduce(self, *_):
            return Done()

    dist.Backend.register_backend("own", lambda _, rank, size, timeout: Own(rank, size), devices=["cpu"])
    join("own")
    for _ in range(25):
        dist.all_reduce(torch.ones(8))
    found = record_once(lambda found: found.get("stack") and completed(found) == [25])
    return {"completed": completed(found), **{key: found[key] for key in ("limit", "pending", "notes")}}


def train_until_told(first_words=True):
    join()
    print(json.dumps(first_words), flush=True)
    while not select.select([sys.stdin], [], [], 0.1)[0]:
        reduce(1)


def use_the_gpu_alone():
    """It has no process group, and a thread that rests as a watchdog does."""
    torch.ones(8, device=DEVICE)
    threading.Thread(target=threading.Event().wait, args=(600,), daemon=True).start()
    print(json.dumps(True), flush=True)
    sys.stdin.read()


def changed_recorder():
    """It stands for a later PyTorch."""
    for name in ("_dump_nccl_trace", "_dump_fr_trace"):
        setattr(NATIVE, name, lambda *_, **__: pickle.dumps({"version": "3.0", "groups": []}))
    train_until_told(torch.__version__)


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


def whole_ring():
    """The probe's reading beside the binding's, and then over and over while the rank makes calls and children."""
    if len(sys.argv) > 2:
        resource.setrlimit(getattr(resource, sys.argv[2]), (2**46, 2**46))
    join()
    reduce(2100)
    record_once(lambda found: completed(found) == [2100])
    [loop] = [thing for thing in gc.get_objects() if type(thing).__module__ == "nccl_probe.loop"]
    dump, called = loop.probe._world.main.recorder._dump, []
    sys.setprofile(lambda frame, *_: called.append(frame.f_code.co_name))
    entries = pickle.loads(dump(True, False, False))["entries"]
    sys.setprofile(None)
    found = {"is_the_same": entries == recorded_entries(), "entries": len(entries)}
    found["is_direct"] = "string_at" in called

    def read_often():
        for _ in range(100):
            dump(True, False, False)

    reader, statuses = threading.Thread(target=read_often), set()
    reader.start()
    while reader.is_alive():
        reduce(20)
        if not (child := os.fork()):
            signal.alarm(30)
            # It takes the recorder's lock. The old backend's would query events, which no child may.
            os._exit(BACKEND == "gloo" and not recorded_entries())
        statuses.add(os.waitpid(child, 0)[1])
    return {**found, "children": sorted(statuses)}


def timing():
    os.environ.update(word.split("=") for word in sys.argv[2:])
    join()
    reduce()
    time.sleep(1.5)
    timed = any("duration_ms" in entry for entry in recorded_entries())
    return {"timed": timed, "notes": record_once(lambda found: found["progress"]).get("notes")}


if __name__ == "__main__":
    # The probe reads a whole ring through the binding only if that has been replaced.
    if sys.argv[1] in ("blocked_driver", "unsafe", "exit_after_destroying"):
        watch_dumps("_dump_nccl_trace")
        watch_dumps("_dump_fr_trace")
    print(json.dumps(globals()[sys.argv[1]]()), flush=True)
    os._exit(0)
