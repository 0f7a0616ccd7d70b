"""The process that talks to the driver, so that a call which blocks for ever blocks nothing else.

It is run as a script and, to stay small, imports nothing from the package. It writes `(kind, body)` messages to
stdout, each marshalled and preceded by its length, and lets go of the driver when stdin closes, as it does when
the daemon dies.
"""

import marshal
import os
import signal
import sys
import threading
import time
import types
from collections.abc import Callable
from functools import partial

TYPE_CHECKING = False  # importing `typing` costs a megabyte
if TYPE_CHECKING:
    from typing import Any

    import pynvml

SHUTDOWN_SECONDS = 2
# Error counters and link states take most of the driver calls and seldom change.
POLLS_PER_HEALTH_READ = 3

THROTTLE_BITS = {"power_cap": 0x4, "hw_slowdown": 0x8, "sw_thermal": 0x20, "hw_thermal": 0x40, "power_brake": 0x80}
RECOVERY_ACTIONS = dict(
    enumerate(("none", "reset", "reboot", "drain_p2p", "drain_and_reset", "recover_imex", "bus_reset", "system_reboot"))
)
CLOCKS = {"sm": 1, "memory": 2}

# Field ids from nvml.h. Those from 251 up mean different things to different drivers, so none is used.
ECC_FIELDS = {"correctable": 3, "uncorrectable": 4}
LIFETIME_ECC_FIELDS = {"correctable": 5, "uncorrectable": 6}
MEMORY_TEMPERATURE, NVLINK_COUNT, NVLINK_TX_KIB, NVLINK_RX_KIB, RECOVERY_ACTION = 82, 91, 138, 139, 230
NVLINK_ERROR_FIELDS = {161: "replay", 162: "recovery", 163: "crc"}
NVLINK5_ERROR_FIELDS = {215: "recovery", 221: "symbol"}
ALL_LINKS = 0xFFFFFFFF
VALUE_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")

_send_lock = threading.Lock()


def send(channel: int, kind: str, body: "Any") -> None:
    payload = marshal.dumps((kind, body))
    data = len(payload).to_bytes(4, "big") + payload
    with _send_lock:
        while data:
            data = data[os.write(channel, data) :]


class GpuLostError(Exception):
    pass


class Gpu:
    """Reads one GPU into the fields of `events.gpus.GpuReading`."""

    def __init__(self, index: int, driver_version: str, xid_events: "Any") -> None:
        self.identity: dict[str, Any] = {"index": index, "uuid": "", "driver_version": driver_version}
        self.handle: Any = None
        self.failures: list[str] = []
        self._xid_events = xid_events
        self._unsupported: set[tuple[object, ...]] = set()
        self._links: list[int] = []
        self._link_errors: dict[tuple[int, int], int] = {}
        self._health: dict[str, Any] = {}
        self._reset_required = False

    def read(self, with_health: bool) -> "dict[str, Any]":
        self._reset_required = False
        try:
            if not self.identity["uuid"] and not self._attach():
                return {}
            if with_health or not self._health:
                self._health = self._read_memory_health() | self._read_pcie() | self._read_nvlinks()
            reading = self.identity | self._health | self._read_load()
        except GpuLostError:
            self._health = {}
            return self.identity | {"lost": True}
        return reading | {"recovery_action": "reset"} if self._reset_required else reading

    def _attach(self) -> bool:
        try:
            self.handle = pynvml.nvmlDeviceGetHandleByIndex(self.identity["index"])
            uuid = pynvml.nvmlDeviceGetUUID(self.handle)
        except pynvml.NVMLError as error:
            # Drivers answer UNKNOWN for the handle of a GPU that fell off the bus before they were opened.
            if error.value in (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_UNKNOWN):
                raise GpuLostError from error
            self.failures.append(f"opening GPU {self.identity['index']}: {error}")
            return False
        self.identity["model"] = self._get("Name") or ""
        if pci := self._get("PciInfo"):
            self.identity["pci_bus_id"] = f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}"
        if not (self._get("MigMode") or [0])[0]:  # MIG switches NVLink off, which is no fault
            count = self._fields([NVLINK_COUNT])[0]
            candidates = range(pynvml.NVML_NVLINK_MAX_LINKS if count is None else count)
            self._links = [link for link in candidates if self._get("NvLinkState", link) is not None]
        self.identity["uuid"] = uuid
        if self._xid_events is not None:
            self._call("nvmlDeviceRegisterEvents", pynvml.nvmlEventTypeXidCriticalError, self._xid_events)
        return True

    def _read_load(self) -> "dict[str, Any]":
        rates, memory = self._get("UtilizationRates"), self._get("MemoryInfo", pynvml.nvmlMemory_v2)
        memory = memory or self._get("MemoryInfo")
        reasons = self._first(("CurrentClocksEventReasons",), ("CurrentClocksThrottleReasons",))
        processes = self._first(("ComputeRunningProcesses_v3",), ("ComputeRunningProcesses_v2",))
        clocks = {name: self._get("ClockInfo", clock) for name, clock in CLOCKS.items()}
        memory_temperature, action = self._fields([MEMORY_TEMPERATURE, RECOVERY_ACTION])
        return {
            "utilization": rates.gpu / 100 if rates else None,
            "memory_utilization": rates.memory / 100 if rates else None,
            "memory_used_bytes": memory.used if memory else None,
            "memory_total_bytes": memory.total if memory else None,
            "power_watts": _from_milli(self._get("PowerUsage")),
            "power_limit_watts": _from_milli(self._get("EnforcedPowerLimit")),
            "energy_joules": _from_milli(self._get("TotalEnergyConsumption")),
            "temperature_celsius": self._first(("TemperatureV", 0), ("Temperature", 0)),
            "memory_temperature_celsius": memory_temperature or None,  # 0 where there is no sensor
            "clock_hertz": {name: mhz * 1e6 for name, mhz in clocks.items() if mhz is not None},
            "throttled": {} if reasons is None else {name: bool(reasons & bit) for name, bit in THROTTLE_BITS.items()},
            "recovery_action": None if action is None else RECOVERY_ACTIONS.get(action, "other"),
            "pids": sorted({process.pid for process in processes or ()}),
            "process_memory_bytes": {p.pid: p.usedGpuMemory for p in processes or () if p.usedGpuMemory},
        }

    def _read_memory_health(self) -> "dict[str, Any]":
        health: dict[str, Any] = {}
        for name, fields in (("ecc_errors", ECC_FIELDS), ("lifetime_ecc_errors", LIFETIME_ECC_FIELDS)):
            counts = zip(fields, self._fields(list(fields.values())), strict=True)
            health[name] = {kind: count for kind, count in counts if count is not None}
        if rows := self._get("RemappedRows"):
            health["remapped_rows"] = {"correctable": rows[0], "uncorrectable": rows[1]}
            health["row_remap_pending"], health["row_remap_failed"] = bool(rows[2]), bool(rows[3])
        return health

    def _read_pcie(self) -> "dict[str, Any]":
        return {
            "pcie_replays": self._get("PcieReplayCounter"),
            "pcie_width": self._get("CurrPcieLinkWidth"),
            "pcie_max_width": self._get("MaxPcieLinkWidth"),
        }

    def _read_nvlinks(self) -> "dict[str, Any]":
        if not self._links:
            return {}
        failures = len(self.failures)
        states = [self._get("NvLinkState", link) for link in self._links]
        answered = len(self.failures) == failures and not self._reset_required
        sent, received = self._fields([(NVLINK_TX_KIB, ALL_LINKS), (NVLINK_RX_KIB, ALL_LINKS)])
        return {
            # A link whose state could not be read is not known to be down.
            "nvlinks_up": sum(map(bool, states)) if answered else None,
            "nvlink_errors": self._read_nvlink_errors(NVLINK_ERROR_FIELDS)
            or self._read_nvlink_errors(NVLINK5_ERROR_FIELDS),
            "nvlink_transmitted_bytes": None if sent is None else sent * 1024,
            "nvlink_received_bytes": None if received is None else received * 1024,
        }

    def _read_nvlink_errors(self, kinds: dict[int, str]) -> dict[str, int]:
        """A link that stops answering keeps its last count, or the sum would look like a counter reset."""
        wanted = [(field, link) for field in kinds for link in self._links]
        totals: dict[str, int] = {}
        for key, count in zip(wanted, self._fields(wanted), strict=True):
            if count is not None:
                self._link_errors[key] = count
            if key in self._link_errors:
                totals[kinds[key[0]]] = totals.get(kinds[key[0]], 0) + self._link_errors[key]
        return totals

    def _fields(self, ids: "list[Any]") -> "list[Any]":
        """The call succeeds even when a field fails, and the failed field reads 0."""
        values = self._get("FieldValues", tuple(ids))
        if values is None:
            return [None] * len(ids)
        return [None if field.nvmlReturn else getattr(field.value, VALUE_MEMBERS[field.valueType]) for field in values]

    def _first(self, current: "tuple[Any, ...]", older: "tuple[Any, ...]") -> "Any":
        value = self._get(*current)
        return self._get(*older) if value is None else value

    def _get(self, name: str, *arguments: object) -> "Any":
        """None for what this GPU, driver or binding does not offer."""
        if (name, *arguments) in self._unsupported:
            return None
        return self._call(f"nvmlDeviceGet{name}", *arguments)

    def _call(self, function: str, *arguments: object) -> "Any":
        try:
            return getattr(pynvml, function)(self.handle, *arguments)
        except pynvml.NVMLError as error:
            match error.value:
                case pynvml.NVML_ERROR_GPU_IS_LOST:
                    raise GpuLostError from error
                case pynvml.NVML_ERROR_RESET_REQUIRED:
                    self._reset_required = True
                case pynvml.NVML_ERROR_FUNCTION_NOT_FOUND | pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH:
                    self._unsupported.add((function.removeprefix("nvmlDeviceGet"), *arguments))
                case pynvml.NVML_ERROR_NOT_SUPPORTED | pynvml.NVML_ERROR_INVALID_ARGUMENT:
                    pass
                case _:
                    self.failures.append(f"{function}: {error}")
            return None


def _from_milli(value: int | None) -> float | None:
    return None if value is None else value / 1000


def _start(work: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()


class Driver:
    def __init__(self, report: Callable[[str, object], None]) -> None:
        self._report = report
        self.stop = threading.Event()
        self.opened = False

    def poll(self, library: str, interval: float) -> None:
        try:
            pynvml.nvmlLib = pynvml.CDLL(library)
            pynvml.nvmlInit()
            self.opened = True
            version, count = pynvml.nvmlSystemGetDriverVersion(), pynvml.nvmlDeviceGetCount()
        except (OSError, pynvml.NVMLError) as error:
            self._report("down", f"cannot open NVML: {error}")
            return
        try:
            events = pynvml.nvmlEventSetCreate()
        except pynvml.NVMLError as error:
            events = None
            self._report("failed", [f"nvmlEventSetCreate: {error}"])
        gpus = [Gpu(index, version, events) for index in range(count)]
        polls = 0
        while not self.stop.is_set():
            readings = [gpu.read(polls % POLLS_PER_HEALTH_READ == 0) for gpu in gpus]
            if failures := [failure for gpu in gpus for failure in gpu.failures]:
                self._report("failed", failures)
                for gpu in gpus:
                    gpu.failures.clear()
            self._report("gpus", [reading for reading in readings if reading])
            if polls == 0 and events is not None:
                _start(self._relay_xids, events, gpus)
            polls += 1
            self.stop.wait(interval)

    def _relay_xids(self, events: "Any", gpus: list[Gpu]) -> None:
        while not self.stop.is_set():
            try:
                event = pynvml.nvmlEventSetWait_v2(events, 1000)
            except pynvml.NVMLError as error:
                if error.value != pynvml.NVML_ERROR_TIMEOUT:
                    self.stop.wait(1)  # with a lost GPU in the set, the wait fails at once
                continue
            # Handles compare unequal, and a lost GPU no longer tells its uuid, so compare what they point to.
            source = next((gpu.identity for gpu in gpus if gpu.handle and bytes(gpu.handle) == bytes(event.device)), {})
            where = {name: source.get(name, "") for name in ("uuid", "pci_bus_id")}
            self._report("xid", {"xid": event.eventData, "time": time.time(), **where})

    def close(self) -> None:
        """Killing a client in mid-call has frozen GPUs, so calls get time to return."""
        self.stop.set()
        signal.alarm(SHUTDOWN_SECONDS)
        for thread in threading.enumerate():
            if thread is not threading.current_thread():
                thread.join()
        if self.opened:
            pynvml.nvmlShutdown()


def main(binding_folder: str, library: str, interval: str) -> None:
    global pynvml
    sys.path.append(binding_folder)
    # The binding imports `find_library` and never calls it. The real module brings in two megabytes.
    sys.modules["ctypes.util"] = types.SimpleNamespace(find_library=lambda _: None)  # type: ignore[assignment]
    import pynvml

    report = partial(send, os.dup(1))
    os.dup2(2, 1)  # the library prints some of its complaints
    threading.excepthook = lambda crash: report("down", f"the NVML reader crashed: {crash.exc_value!r}")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    driver = Driver(report)
    try:
        _start(driver.poll, library, float(interval))
        os.read(0, 1)
    finally:
        driver.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
