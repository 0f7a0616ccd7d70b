/* A stand-in for libnvidia-ml.so.1. Every answer comes from the file `state` beside the library, which the test
 * rewrites while it runs. slots.h, written by __init__.py, names the positions in that file. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "slots.h"

enum { OK = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7, TIMEOUT = 10, HANG = -1 };

typedef struct { volatile int64_t value, error; } Slot;
typedef struct { Slot slot[SLOTS]; } Gpu;
typedef struct { unsigned id, scope; int64_t time, latency; unsigned type, status; uint64_t value; } Field;
typedef struct { unsigned pid; uint64_t memory; unsigned gpu_instance, compute_instance; } Process;
typedef struct { Gpu *gpu; uint64_t type, data; unsigned gpu_instance, compute_instance; } Event;
typedef struct { char legacy_id[16]; unsigned domain, bus, device, device_id, subsystem; char id[32]; } Pci;

static Gpu *gpus, *driver;
static int64_t xids_delivered[MAX_GPUS];
static int registered[MAX_GPUS];

__attribute__((constructor)) static void map_state(void) {
    Dl_info self;
    char path[4096];
    dladdr(map_state, &self);
    snprintf(path, sizeof path, "%.*s/state", (int)(strrchr(self.dli_fname, '/') - self.dli_fname), self.dli_fname);
    int file = open(path, O_RDWR);
    gpus = mmap(NULL, sizeof(Gpu) * (MAX_GPUS + 1), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    driver = gpus + MAX_GPUS;
    close(file);
}

static int status(Gpu *gpu, int slot) {
    while (gpu->slot[slot].error == HANG) usleep(20000);
    return gpu->slot[EVERYTHING].error ? gpu->slot[EVERYTHING].error : gpu->slot[slot].error;
}

#define VALUE(name) gpu->slot[name].value
#define GETTER(call, type, name) \
    int nvmlDeviceGet##call(Gpu *gpu, type *out) { *out = VALUE(name); return status(gpu, name); }

const char *nvmlErrorString(int code) { return "an error"; }
int nvmlInitWithFlags(unsigned flags) {
    driver->slot[OPENS].value++;
    driver->slot[CLIENT].value = getpid();
    return status(driver, OPENS);
}
int nvmlShutdown(void) { driver->slot[CLOSES].value++; return OK; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { snprintf(out, size, "580.65.06"); return OK; }
int nvmlDeviceGetCount_v2(unsigned *out) { *out = driver->slot[COUNT].value; return OK; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu **out) { *out = gpus + index; return status(*out, HANDLE); }
int nvmlDeviceGetUUID(Gpu *gpu, char *out, unsigned size) {
    snprintf(out, size, "GPU-%08x-0000-4000-8000-%012x", (unsigned)driver->slot[HOST].value, (unsigned)(gpu - gpus));
    return status(gpu, HANDLE);
}
int nvmlDeviceGetName(Gpu *gpu, char *out, unsigned size) { snprintf(out, size, "NVIDIA H100 80GB HBM3"); return OK; }
int nvmlDeviceGetPciInfo_v3(Gpu *gpu, Pci *out) { out->bus = 0x1a + 0x10 * (gpu - gpus); return OK; }
int nvmlDeviceGetMigMode(Gpu *gpu, unsigned *now, unsigned *next) { *now = *next = VALUE(MIG); return OK; }

GETTER(PowerUsage, unsigned, POWER_MW)
GETTER(EnforcedPowerLimit, unsigned, POWER_LIMIT_MW)
GETTER(TotalEnergyConsumption, uint64_t, ENERGY_MJ)
GETTER(PcieReplayCounter, unsigned, PCIE_REPLAYS)
GETTER(CurrPcieLinkWidth, unsigned, PCIE_WIDTH)
GETTER(MaxPcieLinkWidth, unsigned, PCIE_MAX_WIDTH)

int nvmlDeviceGetUtilizationRates(Gpu *gpu, unsigned out[2]) {
    out[0] = VALUE(UTILIZATION), out[1] = VALUE(MEMORY_UTILIZATION);
    return status(gpu, UTILIZATION);
}
int nvmlDeviceGetClockInfo(Gpu *gpu, int clock, unsigned *out) {
    int slot = clock == 1 ? SM_CLOCK_MHZ : MEMORY_CLOCK_MHZ;
    *out = VALUE(slot);
    return status(gpu, slot);
}
int nvmlDeviceGetRemappedRows(Gpu *gpu, unsigned *correctable, unsigned *uncorrectable, unsigned *pending,
                              unsigned *failed) {
    *correctable = VALUE(REMAPPED_CORRECTABLE), *uncorrectable = VALUE(REMAPPED_UNCORRECTABLE);
    *pending = VALUE(REMAP_PENDING), *failed = VALUE(REMAP_FAILED);
    return status(gpu, REMAP_FAILED);
}
int nvmlDeviceGetNvLinkState(Gpu *gpu, unsigned link, unsigned *out) {
    *out = link < VALUE(NVLINKS_UP);
    return link < VALUE(NVLINKS) ? status(gpu, NVLINKS_UP) : INVALID_ARGUMENT;
}

static int list_processes(Gpu *gpu, unsigned *count, Process *out) {
    unsigned room = *count;
    int error = status(gpu, PIDS);
    *count = VALUE(PIDS);
    if (error || *count > room) return error ? error : INSUFFICIENT_SIZE;
    for (unsigned i = 0; i < *count; i++) out[i] = (Process){VALUE(PID_LIST + i), VALUE(PROCESS_MEMORY), -1, -1};
    return OK;
}

#ifdef OLD_DRIVER
GETTER(CurrentClocksThrottleReasons, uint64_t, THROTTLE_REASONS)
int nvmlDeviceGetTemperature(Gpu *gpu, int sensor, unsigned *out) {
    *out = VALUE(TEMPERATURE);
    return status(gpu, TEMPERATURE);
}
int nvmlDeviceGetMemoryInfo(Gpu *gpu, uint64_t out[3]) {
    out[0] = VALUE(MEMORY_TOTAL), out[2] = VALUE(MEMORY_USED);
    return status(gpu, MEMORY_USED);
}
int nvmlDeviceGetComputeRunningProcesses_v2(Gpu *gpu, unsigned *count, Process *out) {
    return list_processes(gpu, count, out);
}
#else
GETTER(CurrentClocksEventReasons, uint64_t, THROTTLE_REASONS)
int nvmlDeviceGetTemperatureV(Gpu *gpu, int out[3]) { out[2] = VALUE(TEMPERATURE); return status(gpu, TEMPERATURE); }
int nvmlDeviceGetMemoryInfo_v2(Gpu *gpu, uint64_t out[5]) {
    out[1] = VALUE(MEMORY_TOTAL), out[4] = VALUE(MEMORY_USED);
    return status(gpu, MEMORY_USED);
}
int nvmlDeviceGetComputeRunningProcesses_v3(Gpu *gpu, unsigned *count, Process *out) {
    return list_processes(gpu, count, out);
}
#endif

static int field_slot(const Field *field) {
    switch (field->id) {
    case 3: return ECC_CORRECTABLE;
    case 4: return ECC_UNCORRECTABLE;
    case 5: return LIFETIME_ECC_CORRECTABLE;
    case 6: return LIFETIME_ECC_UNCORRECTABLE;
    case 82: return MEMORY_TEMPERATURE;
    case 91: return NVLINKS;
    case 138: return field->scope == UINT32_MAX ? NVLINK_TX_KIB : -1;
    case 139: return field->scope == UINT32_MAX ? NVLINK_RX_KIB : -1;
    case 161: return REPLAYS_PER_LINK;
    case 162: return RECOVERIES_PER_LINK;
    case 163: return CRC_ERRORS_PER_LINK;
    case 215: return NVLINK5_RECOVERIES_PER_LINK;
    case 221: return NVLINK5_SYMBOL_ERRORS_PER_LINK;
    case 230: return RECOVERY_ACTION;
    default: return -1;
    }
}

/* As in the real library, a field fails by itself and then reads 0. A link that is down gives no counts. */
int nvmlDeviceGetFieldValues(Gpu *gpu, int count, Field *fields) {
    for (Field *field = fields; field < fields + count; field++) {
        int slot = field_slot(field);
        int link_down = field->id >= 161 && field->id <= 221 && field->scope >= VALUE(NVLINKS_UP);
        field->status = slot < 0 || link_down ? NOT_SUPPORTED : status(gpu, slot);
        field->type = slot == NVLINKS || slot == MEMORY_TEMPERATURE || slot == RECOVERY_ACTION ? 1 : 3;
        field->value = field->status ? 0 : VALUE(slot);
    }
    return gpu->slot[EVERYTHING].error;
}

int nvmlEventSetCreate(void **out) { *out = driver; return OK; }
int nvmlDeviceRegisterEvents(Gpu *gpu, uint64_t types, void *set) {
    if (types != 8) return NOT_SUPPORTED;
    xids_delivered[gpu - gpus] = VALUE(XIDS); /* nothing from before is delivered */
    registered[gpu - gpus] = 1;
    return status(gpu, XIDS);
}
int nvmlEventSetWait_v2(void *set, Event *out, unsigned timeout_ms) {
    for (unsigned waited = 0; waited < timeout_ms; waited += 250) {
        for (int i = 0; i < MAX_GPUS; i++) {
            Gpu *gpu = gpus + i;
            if (registered[i] && xids_delivered[i] < VALUE(XIDS)) {
                *out = (Event){gpu, 8, VALUE(XID_LIST + xids_delivered[i]++ % LIST_LENGTH), -1, -1};
                return OK;
            }
        }
        usleep(250000);
    }
    return TIMEOUT;
}
