"""How much each of the NVIDIA driver's Xid errors matters, going by the action that NVIDIA advises for it."""

from enum import StrEnum


class XidSeverity(StrEnum):
    CRITICAL = "critical"  # the GPU needs a reset, a reboot or a repair
    WARNING = "warning"
    APPLICATION = "application"  # usually a bug in the job
    INFO = "info"


FELL_OFF_THE_BUS = 79
_RECOVERY_ACTION_CHANGED = 154
_NVLINK5 = range(144, 151)
_NEED_A_RESET = (46, 48, 62, 64, 74, 79, 95, 109, 110, 119, 120, 136, 140, 143, 151, 155, 156, 158)
_SEVERITIES = {
    **dict.fromkeys(_NEED_A_RESET, XidSeverity.CRITICAL),
    **dict.fromkeys((13, 31, 69), XidSeverity.APPLICATION),
    **dict.fromkeys((43, 45, 63, 121, 137), XidSeverity.INFO),
}


def xid_severity(xid: int, message: str = "") -> XidSeverity:
    """A few codes are graded by the kernel's message, which NVML does not pass on. An unknown code is a warning."""
    if xid in _NVLINK5 and "Fatal" in message.split():
        return XidSeverity.CRITICAL
    if xid == _RECOVERY_ACTION_CHANGED and " to " in message:
        action = message.partition(" to ")[2]
        if "Reset" in action or "Reboot" in action:
            return XidSeverity.CRITICAL
        if "(None)" in action:
            return XidSeverity.INFO
    return _SEVERITIES.get(xid, XidSeverity.WARNING)
