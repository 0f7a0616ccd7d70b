"""A sysfs with two RDMA ports: one carries a job's traffic, and the other almost none."""

from collections import Counter
from pathlib import Path

from lab.background import Background

USED, UNUSED = "mlx5_0", "mlx5_1"
_WORDS_PER_SECOND = {USED: 10**9, UNUSED: 30}
_ERRORS = (
    "counters/link_downed",
    "counters/excessive_buffer_overrun_errors",
    "counters/local_link_integrity_errors",
    "hw_counters/rnr_nak_retry_err",
    "hw_counters/local_ack_timeout_err",
)


class FakePorts(Background):
    def __init__(self, sysfs):
        super().__init__()
        self.sysfs, self._counts = Path(sysfs), Counter()
        for device in (USED, UNUSED):
            for counter in _ERRORS:
                self.count(device, counter, 3)  # from long ago
            self._write(device, "state", "4: ACTIVE")

    def run(self):
        while not self._done.wait(1):
            for device, words in _WORDS_PER_SECOND.items():
                self.count(device, "counters/port_xmit_data", words)
                self.count(device, "counters/port_rcv_data", words)

    def count(self, device, counter, more=1):
        self._counts[device, counter] += more
        self._write(device, counter, self._counts[device, counter])

    def go_down(self, device):
        self._write(device, "state", "1: DOWN")
        self.count(device, "counters/link_downed")

    def _write(self, device, name, value):
        path = self.sysfs / f"class/infiniband/{device}/ports/1/{name}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".new").write_text(f"{value}\n")
        path.with_suffix(".new").rename(path)
