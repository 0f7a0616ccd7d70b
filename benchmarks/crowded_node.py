"""Tenants' huge logs and abandoned requests, and whether a hung job beside them is still paged by name.

Exits 1 if a target is missed.
"""

import socket
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from benchmarks.common import arguments, peak_mib, show
from lab import log_lines
from lab.daemon import Daemon
from lab.hung_job import hung_job
from lab.prometheus import Prometheus
from lab.servers import fetch_bytes, wait_until

MOST_MIB, SLOWEST_SCRAPE, ABANDONED = 300, 2, 1000
ROUTES = ("/metrics", "/metrics", "/status", "/", "/evidence?job={}")


def log_text(ranks, with_errors):
    """Each rank prints its timeout and its counters, or else a long exception."""
    if with_errors:
        return "".join(log_lines.raised(f"ValueError: {rank} {'x' * 300}", rank) for rank in range(ranks))
    return "".join("".join(log_lines.timeout(rank).splitlines(keepends=True)[:2]) for rank in range(ranks))


def scrape_behind_abandoned_requests(daemon, routes):
    """The requests come faster than they are answered, and the time runs from the last."""
    for number in range(ABANDONED):
        with socket.create_connection(("127.0.0.1", daemon.port)) as client:
            client.sendall(f"GET {routes[number % len(routes)].format(number)} HTTP/1.1\r\n\r\n".encode())
    asked = time.monotonic()
    fetch_bytes(urllib.request.Request(f"{daemon.url}/metrics", headers={"Accept-Encoding": "gzip"}), timeout=600)
    return time.monotonic() - asked


def main():
    parser = arguments(__doc__)
    parser.add_argument("--logs", type=int, default=20)
    parser.add_argument("--ranks", type=int, default=65_536, help="in each log")
    parser.add_argument("--errors", action="store_true", help="each rank logs an exception, and no timeout")
    options = parser.parse_args()
    text = log_text(options.ranks, options.errors)
    with (
        tempfile.TemporaryDirectory() as folder,
        Daemon("--logs", folder, collectors=("logs", "processes", "probe", "stacks")) as daemon,
        Prometheus([f"127.0.0.1:{daemon.port}"], scrape="15s", evaluation="10s") as prometheus,
    ):
        logs = [Path(folder, f"{number}.out") for number in range(options.logs)]
        for log in logs:
            log.write_text("step 1 | loss 1.5\n")
        daemon.wait_for(lambda seen: len(seen.select("nccl_training_step")) >= len(logs), "the logs")
        for log in logs:
            with log.open("a") as file:
                file.write(text)
        with hung_job("neighbour", env={"WAITS_IN": "all_reduce"}):
            began = time.monotonic()

            def page():
                pages = prometheus.alerts("NcclJobStalled")
                return next((each for each in pages if each["labels"]["training_job"] == "neighbour"), None)

            named = wait_until(page, "the page", 300, 1)["annotations"]["suspect_ranks"]
            paged_after = time.monotonic() - began
            is_read = f"nccl_exporter_log_read_bytes_total >= {len(logs) * len(text)}"
            wait_until(lambda: prometheus.query(is_read), "the logs to be read", 3600, 2)
            read_after = time.monotonic() - began
            time.sleep(5)
            metrics = daemon.scrape()
            scrapes = [scrape_behind_abandoned_requests(daemon, routes) for routes in (ROUTES[:1], ROUTES)]
            peak = peak_mib(daemon.process.pid)
        [(_, failed)] = prometheus.query("count_over_time(up[2h]) - sum_over_time(up[2h])")
    ours = (each for each in metrics.select("nccl_watchdog_timeouts_total") if folder in each.labels["training_job"])
    counted, logged = sum(each.value for each in ours), 0 if options.errors else len(logs) * options.ranks
    rows = [
        ("most memory", f"{peak:.0f} MiB"),
        ("timeouts counted", f"{counted:,.0f} of {logged:,}, within {read_after:.0f} s"),
        ("series", len(metrics.samples)),
        ("the neighbour's page", f"names rank {named or 'nobody'}, {paged_after:.0f} s after its launch"),
        ("failed scrapes", int(failed)),
        (f"a scrape behind {ABANDONED:,} abandoned ones", f"{scrapes[0]:.2f} s"),
        ("the same, with every route among them", f"{scrapes[1]:.2f} s"),
    ]
    show(f"{len(logs)} logs of {len(text) / 1e6:.0f} MB each", ("", ""), rows)
    return int(peak >= MOST_MIB or counted != logged or named != "1" or max(scrapes) > SLOWEST_SCRAPE)


if __name__ == "__main__":
    sys.exit(main())
