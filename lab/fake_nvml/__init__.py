"""A fake NVIDIA driver for the real `pynvml` to load, steered while it runs.

nvml = FakeNvml(tmp_path / "nvml", gpus=8)
with Daemon(collectors=["nvml"], env=nvml.env):  # or --nvml.library=nvml.library
    nvml.set(2, utilization=100, power_mw=70_000)
    nvml.set_pids(2, [1234])
    nvml.raise_xid(2, 79)
    nvml.lose(2)
"""

import mmap
import os
import subprocess
from pathlib import Path

NOT_SUPPORTED, NO_PERMISSION, DRIVER_NOT_LOADED, TIMEOUT, GPU_IS_LOST, RESET_REQUIRED, UNKNOWN = (
    3,
    4,
    9,
    10,
    15,
    16,
    999,
)
HANG = -1

# A busy, healthy H100, in NVML's own units.
READINGS = {
    "utilization": 97,
    "memory_utilization": 41,
    "memory_used": 60 * 2**30,
    "process_memory": 2**30,
    "memory_total": 80 * 2**30,
    "power_mw": 612_500,
    "power_limit_mw": 700_000,
    "energy_mj": 9_000_000_000,
    "temperature": 64,
    "memory_temperature": 71,
    "sm_clock_mhz": 1980,
    "memory_clock_mhz": 2619,
    "throttle_reasons": 0,
    "ecc_correctable": 0,
    "ecc_uncorrectable": 0,
    "lifetime_ecc_correctable": 0,
    "lifetime_ecc_uncorrectable": 0,
    "remapped_correctable": 0,
    "remapped_uncorrectable": 0,
    "remap_pending": 0,
    "remap_failed": 0,
    "recovery_action": 0,
    "pcie_replays": 0,
    "pcie_width": 16,
    "pcie_max_width": 16,
    "mig": 0,
    "nvlinks": 18,
    "nvlinks_up": 18,
    "nvlink_tx_kib": 5_000_000,
    "nvlink_rx_kib": 6_000_000,
    "replays_per_link": 0,
    "recoveries_per_link": 0,
    "crc_errors_per_link": 0,
    "nvlink5_recoveries_per_link": 0,
    "nvlink5_symbol_errors_per_link": 0,
}
_MAX_GPUS = 16
_DRIVER = _MAX_GPUS  # the driver's own slots follow the last GPU's
_LIST_LENGTH = 64
_NAMES = [*READINGS, "everything", "handle", "pids", "xids", "count", "host", "opens", "closes", "client", "pid_list"]
_SLOT = {name: position for position, name in enumerate(_NAMES)}
_SLOT["xid_list"] = _SLOT["pid_list"] + _LIST_LENGTH
_SLOTS = _SLOT["xid_list"] + _LIST_LENGTH


class FakeNvml:
    """`host` goes into the uuids, to tell nodes apart. An old driver has only the older names of some calls."""

    def __init__(self, folder, gpus=8, host=0, old_driver=False):
        self.folder = Path(folder).resolve()
        self.folder.mkdir(parents=True, exist_ok=True)
        self.library = str(self.folder / "libnvidia-ml.so.1")
        self.env = {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(self.folder), os.getenv("LD_LIBRARY_PATH")]))}
        self._host = host
        self._build(old_driver)
        with open(self.folder / "state", "w+b") as file:
            file.truncate((_MAX_GPUS + 1) * _SLOTS * 16)
            self._cells = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
        self.set(_DRIVER, count=gpus, host=host)
        for gpu in range(gpus):
            self.set(gpu, **READINGS)

    def uuid(self, gpu):
        return f"GPU-{self._host:08x}-0000-4000-8000-{gpu:012x}"

    def pci_bus_id(self, gpu):
        return f"0000:{0x1A + 0x10 * gpu:02x}:00"

    def set(self, gpu, **readings):
        for name, value in readings.items():
            self._cells[_cell(gpu, name)] = value

    def set_pids(self, gpu, pids):
        for position, pid in enumerate(pids):
            self._cells[_cell(gpu, "pid_list", position)] = pid
        self.set(gpu, pids=len(pids))

    def set_count(self, gpus):
        self.set(_DRIVER, count=gpus)

    def raise_xid(self, gpu, xid):
        raised = self._cells[_cell(gpu, "xids")]
        self._cells[_cell(gpu, "xid_list", raised % _LIST_LENGTH)] = xid
        self.set(gpu, xids=raised + 1)

    def fail(self, gpu, *readings, error=NOT_SUPPORTED):
        """Make the calls for these readings fail or, with `HANG`, block. An error of 0 mends them."""
        for name in readings:
            self._cells[_cell(gpu, name) + 1] = error

    def fail_to_open(self, error=DRIVER_NOT_LOADED):
        self.fail(_DRIVER, "opens", error=error)

    def lose(self, gpu, lost=True):
        self.fail(gpu, "everything", error=GPU_IS_LOST if lost else 0)

    def hang(self, gpu=0, hung=True):
        self.fail(gpu, "power_mw", error=HANG if hung else 0)

    @property
    def opens(self):
        return self._cells[_cell(_DRIVER, "opens")]

    @property
    def closes(self):
        return self._cells[_cell(_DRIVER, "closes")]

    @property
    def client_pid(self):
        """The process that opened the library last."""
        return self._cells[_cell(_DRIVER, "client")]

    def _build(self, old_driver):
        constants = {**_SLOT, "slots": _SLOTS, "max_gpus": _MAX_GPUS, "list_length": _LIST_LENGTH}
        header = "".join(f"#define {name.upper()} {value}\n" for name, value in constants.items())
        (self.folder / "slots.h").write_text(header + "#define OLD_DRIVER\n" * old_driver)
        source = Path(__file__).with_name("nvml.c")
        subprocess.run(["cc", "-shared", "-fPIC", "-I", self.folder, "-o", self.library, source, "-ldl"], check=True)


def _cell(gpu, name, position=0):
    return 2 * (gpu * _SLOTS + _SLOT[name] + position)
