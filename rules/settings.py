"""The thresholds and link bases that users may change. Each is a constant series, which the other rules read."""

from dataclasses import dataclass

from nccl_exporter.blame import excuses
from rules.model import Comment, Entry, Record

DEFAULT_GRAFANA = "http://localhost:3000"


@dataclass(frozen=True)
class Setting:
    name: str
    default: float
    meaning: str

    def __str__(self) -> str:
        """Its value, in PromQL."""
        return f"scalar(max(nccl_setting:{self.name}))"

    def entries(self) -> list[Entry]:
        return [Comment(self.meaning), Record(f"nccl_setting:{self.name}", f"vector({self.default})")]


SHADOW_MODE = Setting(
    "shadow_mode", 0, '1 keeps every page pending, with the severity "shadow". It is never sent, and can be counted.'
)
PAGE_MIN_GPUS = Setting("page_min_gpus", 1, "A job with fewer GPUs than this gets a warning in place of a page.")
CONFIRM_SECONDS = Setting(
    "confirm_seconds", 18, "How long evidence must hold before it is believed. Keep it above the scrape interval."
)
NO_SUSPECT_SECONDS = Setting(
    "no_suspect_seconds",
    int(excuses.NO_SUSPECT_SECONDS),
    "How long probed ranks may be seen waiting with no suspect before the page.",
)
TIMEOUT_RATIO = Setting(
    "timeout_ratio",
    excuses.TIMEOUT_RATIO,
    "A busy suspect, or passive evidence alone, pages at this share of the collective's timeout.",
)
ASSUMED_TIMEOUT_SECONDS = Setting(
    "assumed_timeout_seconds",
    int(excuses.ASSUMED_TIMEOUT),
    "The collective's timeout, where the exporter cannot see it.",
)
LOG_EVENT_SECONDS = Setting(
    "log_event_seconds", 600, "How long a logged timeout, failure or NaN loss keeps its alert firing."
)
STARTUP_SECONDS = Setting("startup_seconds", 1800, "How long a job may take to make its first progress.")
IDLE_SECONDS = Setting(
    "idle_seconds", 1800, "How long a job may go without progress while no rank waits, or stay in a debugger."
)
INPUT_WAIT_SECONDS = Setting(
    "input_wait_seconds",
    600,
    "How long a job may await input before a warning, unless it has waited half as long before.",
)
RESTARTS_PER_HOUR = Setting("restarts_per_hour", 3, "Restarts within an hour that make a restart loop.")
STRAGGLER_GAP_RATIO = Setting(
    "straggler_gap_ratio",
    0.15,
    "A straggler's share of time in communication is at least this far below its job's median.",
)
SLOWDOWN_RATIO = Setting("slowdown_ratio", 1.2, "A job is slow once its steps take this multiple of their best time.")
LATENCY_FACTOR = Setting("latency_factor", 3, "Collective latency is high at this multiple of the job's own median.")
XID_SECONDS = Setting("xid_seconds", 3600, "How long a critical Xid keeps its alert firing.")
UNREAD_LOG_BYTES = Setting(
    "unread_log_bytes", 268435456, "The exporter is behind when this much log text stays unread."
)
REPEAT_OFFENDER_JOBS = Setting(
    "repeat_offender_jobs", 3, "A node is a repeat offender once this many different jobs have named it within a week."
)

RULES: list[Entry] = [
    *SHADOW_MODE.entries(),
    Comment("Where you publish docs/runbooks.md. Left empty, alerts link to the Runbooks dashboard in Grafana."),
    Record("nccl_setting:runbook_url", "vector(1)", labels={"url": ""}),
    Comment("Where Grafana is, with no trailing slash."),
    Record("nccl_setting:grafana_url", "vector(1)", labels={"url": DEFAULT_GRAFANA}),
    Comment("Where `inspect` can reach this Prometheus. Left empty, the page gives its --web.external-url."),
    Record("nccl_setting:prometheus_url", "vector(1)", labels={"url": ""}),
    Comment("Where a browser can reach the responder. Left empty, pages do not link to it."),
    Record("nccl_setting:responder_url", "vector(1)", labels={"url": ""}),
    *PAGE_MIN_GPUS.entries(),
    *CONFIRM_SECONDS.entries(),
    *NO_SUSPECT_SECONDS.entries(),
    *TIMEOUT_RATIO.entries(),
    *ASSUMED_TIMEOUT_SECONDS.entries(),
    *LOG_EVENT_SECONDS.entries(),
    *STARTUP_SECONDS.entries(),
    *IDLE_SECONDS.entries(),
    *INPUT_WAIT_SECONDS.entries(),
    *RESTARTS_PER_HOUR.entries(),
    *STRAGGLER_GAP_RATIO.entries(),
    *SLOWDOWN_RATIO.entries(),
    *LATENCY_FACTOR.entries(),
    *XID_SECONDS.entries(),
    *UNREAD_LOG_BYTES.entries(),
    *REPEAT_OFFENDER_JOBS.entries(),
]
