"""What a real daemon offers, with logs, GPUs and the probe in processes that pretend to be ranks."""

import json
import shutil
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.error import HTTPError

from lab import fake_torch
from lab.daemon import Daemon
from lab.fake_nvml import FakeNvml
from lab.log_lines import INSPECTOR, STORY
from lab.log_messages import MESSAGES
from lab.prometheus import DEPLOY
from lab.servers import fetch
from tests.contract import items

PROBE = "exporter/nccl_probe/sitecustomize.py"
ROUTES = ("/", "/metrics", "/healthz", "/status")
XIDS = (48, 13, 43, 92)
LOGS = [
    STORY,
    INSPECTOR,
    "Training:  42%|####2     | 4200/10000 [1:10:00<1:36:40,  1.00s/it, loss=1.25]",
    *(f"step 7 | loss 1.5 | {rate}" for rate in ("tokens/s: 900", "samples/s: 90", "(TFLOP/s/GPU): 400")),
    *(f"n1:4:5 [0] NCCL INFO Using network {name}" for name in ("IB", "Socket", "AWS Libfabric", "FasTrak")),
    *(line for lines in MESSAGES.values() for line in lines),
]
RANK = """
import sitecustomize, select, sys
import torch.distributed.distributed_c10d as c10d
import colorsys  # The real torch goes on importing too.
print(flush=True)
while not select.select([sys.stdin], [], [], 0.1)[0]:
    c10d.nccl.run(1)
"""
C10D = """
import fake_torch, torch
nccl = fake_torch.FakeNccl(0, 1)
vars(torch).update(vars(nccl.torch))
globals().update(vars(nccl.c10d))
"""


def logs_and_gpus(folder):
    (folder / "logs").mkdir()
    size = sum((folder / f"logs/{number}.out").write_bytes(f"{text}\n".encode()) for number, text in enumerate(LOGS))
    nvml = FakeNvml(folder / "nvml", gpus=9)
    for gpu in range(9):
        nvml.set(gpu, recovery_action=gpu if gpu < 8 else 99)
    nvml.fail(8, "replays_per_link", "recoveries_per_link", "crc_errors_per_link")  # as with NVLink 5
    (empty := folder / "empty").mkdir()
    flags = ("--logs", folder / "logs", "--path.procfs", empty, "--path.sysfs", empty)
    collectors = ("logs", "nvml", "processes", "probe", "stacks", "kubernetes", "slurm", "infiniband")
    with Daemon(*flags, collectors=collectors, env=nvml.env | {"KUBERNETES_SERVICE_HOST": ""}) as daemon:
        daemon.wait_for(lambda m: len(m.select("nccl_exporter_collector_up")) == len(collectors), "each collector")
        for xid in XIDS:
            nvml.raise_xid(0, xid)
        metrics = daemon.wait_for(
            lambda m: (
                m.value("nccl_exporter_log_read_bytes_total") == size
                and len(m.select("nccl_gpu_xid_errors_total", gpu="0")) >= len(XIDS)
            ),
            "the logs and the Xids",
        )
        yield from items.of_scrape(metrics.text)
        for route in ROUTES:
            with suppress(HTTPError):
                fetch(daemon.url + route)
                yield f"route {route}"
        yield from items.of_json("/status", json.loads(fetch(f"{daemon.url}/status")))


def probed_jobs(folder):
    """The probe is one copied file, in a Python that has no installed package."""
    (folder / "torch/distributed").mkdir(parents=True)
    (folder / "torch/__init__.py").touch()
    (folder / "torch/distributed/distributed_c10d.py").write_text(C10D)
    shutil.copy(fake_torch.__file__, folder)
    shutil.copy(DEPLOY.parent / PROBE, folder)
    (shared := Path(folder, "shared")).mkdir()
    jobs = {"off": {"PROBE": "0"}, "plain": {}, "tuned": {"STALL_AFTER": "7m", "PAGING": "0"}}
    with ExitStack() as stack:
        for name, own in jobs.items():
            env = {f"NCCL_EXPORTER_{key}": value for key, value in {"JOB": name, "PROBE_DIR": shared, **own}.items()}
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            rank = subprocess.Popen([sys.executable, "-S", "-c", RANK], env=env | {"PYTHONPATH": folder}, **pipes)
            stack.enter_context(rank).stdout.readline()
        with Daemon(f"--probe.dir={shared}", collectors=("probe",)) as daemon:
            metrics = daemon.wait_for(
                lambda m: len(m.select("nccl_last_completed_seqnum")) >= 2,
                "two jobs, through the single-file probe and NCCL_EXPORTER_PROBE_DIR",
            )
    yield f"probe {PROBE}"
    thresholds = metrics.by("training_job", "nccl_stall_threshold_seconds")
    paging = metrics.by("training_job", "nccl_job_paging_enabled")
    honoured = {
        "PROBE_DIR": bool(thresholds),
        "JOB": {"plain", "tuned"} <= thresholds.keys(),
        "PROBE": "off" not in thresholds,
        "STALL_AFTER": thresholds.get("tuned") == 420,
        "PAGING": (paging.get("plain"), paging.get("tuned")) == (1, 0),
    }
    yield from (f"job-variable NCCL_EXPORTER_{name}" for name, works in honoured.items() if works)
