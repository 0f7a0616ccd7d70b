"""What the daemon was told. `config` reads it from flags, variables and a file."""

import re
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address

from nccl_exporter.tokens import Token


@dataclass(frozen=True)
class Settings:
    address: tuple[str, int]
    web_config: str | None
    serves_evidence: bool
    token: Token | None
    advertised_ip: IPv4Address | IPv6Address | None
    logs: list[str]
    step_patterns: list[re.Pattern[bytes]]
    node: str
    stall_after: float
    stall_max: float
    retention: float
    collectors: frozenset[str]
    own_user_only: bool
    exit_with: int | None
    group_metrics: bool
    native_stacks: bool
    probe_dir: str | None
    probe_install_dir: str | None
    nvml_interval: float
    nvml_library: str | None
    nvml_release_file: str
    procfs: str
    sysfs: str
    log_level: str
