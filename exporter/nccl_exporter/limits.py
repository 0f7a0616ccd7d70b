"""Caps on untrusted input, all above what real jobs bring. Past a cap: count it, say so once, carry on."""

KIB = 1024
MIB = 1024 * KIB

LINE_BYTES = 64 * KIB
LOG_FILES = 8192
REPLAY_BYTES = 4 * MIB
JOBS = 512
RANKS_PER_JOB = 131_072
GROUPS_PER_RANK = 128
DUMP_BYTES = 64 * MIB
PROBE_RECORD_BYTES = 256 * KIB
PROCESSES = 1024
LATENCY_SERIES_PER_JOB = 64
LABEL_CHARS = 200
