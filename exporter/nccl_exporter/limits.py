"""Caps on untrusted input, all above what real jobs bring. Past a cap: count it, say so once, carry on."""

KIB = 1024
MIB = 1024 * KIB

LINE_BYTES = 64 * KIB
LOG_FILES = 8192
LOG_FOLDERS = 32_768
HTTP_CLIENTS = 128
HTTP_HEAD_BYTES = 16 * KIB
HTTP_UNSENT_BYTES = 64 * MIB
REPLAY_BYTES = 4 * MIB
JOBS = 512
RANKS_PER_JOB = 131_072
GROUPS_PER_RANK = 128
DUMP_BYTES = 64 * MIB
DUMP_ENTRIES = 200_000
DUMP_MEMORY_BYTES = 1024 * MIB
EXPORT_BYTES = 64 * MIB
EXPANSION = 400  # of a compressed file, once it has given this much:
EXPANDED_BYTES = 128 * MIB
PROBE_RECORD_BYTES = 256 * KIB
PROCESSES = 1024
LATENCY_SERIES_PER_JOB = 64
LABEL_CHARS = 200
POD_LIST_BYTES = 64 * MIB
DELETED_PODS = 1024
XID_SERIES = 256
XID_BURST = 16_384
STACKS_PER_JOB = 64  # different ones, in a node's /evidence
INSPECTED_NODES = 32_768
EVIDENCE_BYTES = 16 * MIB  # from one node
EVIDENCE_BYTES_AT_ONCE = 128 * MIB
PROMETHEUS_ANSWER_BYTES = 256 * MIB
BUNDLE_BYTES = 512 * MIB
WEBHOOK_BYTES = 4 * MIB
WEBHOOK_JOBS = 1024  # in one delivery, and being looked at together
# The budget of the whole node. Past it, the largest job loses detail.
LOG_DETAILS = 200_000  # ranks, timeouts, counters and errors that are kept from logs
HELD_LOG_EVENTS = 32_768  # of logs whose job is not yet known
OPTIONAL_SERIES = 20_000  # for each group, each rank in a log, and latency
LISTED_RANKS = 768  # of those that a job's logs name; the others' timeouts are counted together
