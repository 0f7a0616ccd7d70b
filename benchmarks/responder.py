"""Times each of the responder's pages over a database of many incidents, all of them in the period that is shown."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from statistics import median

from msgspec.structs import replace

from benchmarks.common import STATUS, arguments, peak_mib, progress, show
from lab.responder import Responder
from lab.servers import free_port
from lab.simulation.history import fill
from lab.simulation.inspected import whole
from lab.simulation.large_job import stalled_job
from nccl_exporter.responder.store import Store, incidents

PAGES = (
    "/",
    "/?period=all",
    "/?period=24h",
    "/?namespace=research&cause=stuck",
    "/?job=slurm-4001",
    "/?job=no-such-job",
    "/?node=gpu0003",
    "/?line=data.py:42+in+next_batch",
    "/?before=500",
    "/incidents/2",
    "/incidents/1",
    "/api/incidents",
    "/metrics",
)


def seconds_for(responder, path):
    began = time.perf_counter()
    responder.get(path)
    return time.perf_counter() - began


def main():
    parser = arguments(__doc__)
    parser.add_argument("--incidents", type=int, default=100_000)
    parser.add_argument("--ranks", type=int, default=16_384, help="of the job in incident 1")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        with STATUS.status("Filling the database"), closing(Store(Path(folder))) as store:
            store.transact(lambda db: fill(db, args.incidents, time.time(), seed=args.seed))
            large = incidents.evidence_of(whole(stalled_job(args.ranks, culprit=5)))
            store.transact(lambda db: incidents.save(db, replace(incidents.by_id(db, 1), idle_gpus=args.ranks), large))
        with Responder(f"http://127.0.0.1:{free_port()}", folder) as responder:
            times = {path: [seconds_for(responder, path) for _ in range(5)] for path in progress(PAGES, "Pages")}
            with ThreadPoolExecutor() as pool:
                busy = pool.submit(seconds_for, responder, "/?period=all")
                time.sleep(0.05)
                times["/healthz, behind a slow page"] = [seconds_for(responder, "/healthz")]
                busy.result()
            size, peak = store.path.stat().st_size / 2**20, peak_mib(responder.process.pid)
    title = f"{args.incidents:,} incidents in {size:.0f} MiB; the responder's peak is {peak:.0f} MiB"
    show(title, ("Page", "Median s", "Slowest s"), [(p, f"{median(t):.3f}", f"{max(t):.3f}") for p, t in times.items()])


if __name__ == "__main__":
    main()
