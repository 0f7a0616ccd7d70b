"""Every metric about jobs, ranks and the exporter itself. GPU metrics are declared in `gpus`."""

from nccl_exporter.blame.kinds import STALL_CAUSES
from nccl_exporter.outputs.metrics.base import Metric

JOB = ("training_namespace", "training_job")
RANK = (*JOB, "rank")
JOB_ON_NODE = (*JOB, "node")
RANK_ON_NODE = (*JOB, "rank", "node")

# Ranks
RANK_INFO = Metric(
    "nccl_rank_info",
    (*RANK_ON_NODE, "training_pod", "local_rank", "uuid", "backend", "basis"),
    "Where a rank runs. The basis is probe or passive.",
)
RANK_STATE = Metric(
    "nccl_rank_state",
    (*RANK, "state"),
    "1 for the rank's state, 0 for each other. Absent for a rank that is known from a log alone.",
)
RANK_START = Metric("nccl_rank_start_timestamp_seconds", RANK, "When the rank's process started.")
RANK_LAST_PROGRESS = Metric(
    "nccl_rank_last_progress_timestamp_seconds", RANK, "When a sequence number or training step last moved."
)
RANK_EXIT = Metric("nccl_rank_exit_timestamp_seconds", RANK_ON_NODE, "When the rank's process ended.")
RANK_EXIT_CODE = Metric(
    "nccl_rank_exit_code", RANK, "The exit code, from the process or the launcher's log. A negative code is a signal."
)
RANK_COMM_WAIT = Metric(
    "nccl_rank_communication_seconds_total",
    RANK,
    "Time spent inside collectives, sends and receives, sampled by the probe. A straggler has the lowest rate.",
)
RANK_FEEDING = Metric(
    "nccl_rank_feeding_seconds_total",
    RANK,
    "Time spent awaiting input that the rank then hands on to others, as a server's first rank does. Absent while 0.",
)
LAST_ENQUEUED = Metric(
    "nccl_last_enqueued_seqnum", (*RANK, "group"), "PyTorch's number of the last collective enqueued."
)
LAST_COMPLETED = Metric(
    "nccl_last_completed_seqnum", (*RANK, "group"), "PyTorch's number of the last collective completed."
)
TIMEOUTS = Metric(
    "nccl_watchdog_timeouts_total",
    RANK,
    "NCCL watchdog and gloo timeouts that the rank logged. The rank is empty where the log does not tell it, "
    "and for all but the first 768 ranks in a job's logs, or fewer on a node that is over its budget.",
)

# Jobs
WORLD_SIZE = Metric("nccl_world_size", JOB, "Ranks in the whole job.")
JOB_RANKS = Metric("nccl_job_ranks", (*JOB_ON_NODE, "state"), "Ranks on this node in each state that has any.")
JOB_LAST_PROGRESS = Metric(
    "nccl_job_last_progress_timestamp_seconds", JOB_ON_NODE, "The latest progress of any rank on this node."
)
JOB_LIVE_RANKS = Metric(
    "nccl_job_live_ranks", JOB_ON_NODE, "Ranks on this node that have neither exited nor begun terminating."
)
JOB_START = Metric(
    "nccl_job_start_timestamp_seconds",
    JOB_ON_NODE,
    "The latest start of any of the job's ranks on this node. A process that replaces its default group starts anew.",
)
JOB_SURELY_MOVED = Metric(
    "nccl_job_surely_moved_timestamp_seconds",
    JOB_ON_NODE,
    "Up to 3 s before the latest progress here. If the job starts anew elsewhere after this, these ranks are left out.",
)
JOB_UNJOINED = Metric(
    "nccl_job_unjoined_world_size",
    JOB_ON_NODE,
    "The world size that the launcher gave, while no process of the job on this node has made a group.",
)
JOB_INTERRUPTED = Metric(
    "nccl_job_interrupted_info",
    JOB_ON_NODE,
    "1 for about two minutes after steady progress here paused for over 10 s, as for a checkpoint.",
)
JOB_INFO = Metric(
    "nccl_job_info", (*JOB_ON_NODE, "owner", "queue"), "The job's owner and queue, where the scheduler gives either."
)
JOB_RESTARTS = Metric(
    "nccl_job_restarts_total", JOB_ON_NODE, "Times that new processes replaced the job's ranks on this node."
)
JOB_PAGING = Metric("nccl_job_paging_enabled", JOB_ON_NODE, "0 when the job has opted out of alerts.")
TRANSPORT = Metric(
    "nccl_transport_info",
    (*JOB_ON_NODE, "transport"),
    "The network that NCCL logged it uses: ib, socket, efa or other.",
)

# Training progress
STEP = Metric("nccl_training_step", JOB, "The last training step in the log.")
STEP_TARGET = Metric("nccl_training_target_step", JOB, "The step at which the run or epoch ends.")
STEP_DURATION = Metric("nccl_training_step_duration_seconds", JOB, "The last step time in the log.")
LOSS = Metric("nccl_training_loss", JOB, "The last finite loss in the log.")
THROUGHPUT = Metric("nccl_training_throughput", (*JOB, "unit"), "The last throughput in the log.")
NONFINITE_LOSSES = Metric("nccl_training_nonfinite_losses_total", JOB, "NaN or infinite losses in the log.")
LAST_NONFINITE_LOSS = Metric(
    "nccl_training_last_nonfinite_loss_timestamp_seconds", JOB, "When a NaN or infinite loss was last logged."
)

# Pace
RANK_ACTIVITY = Metric(
    "nccl_rank_activity_seconds_total",
    (*RANK, "activity"),
    "The training thread's time in data, checkpoint, compile, gc, communication or other. Needs the probe.",
)
JOB_STEPS = Metric("nccl_job_steps_total", JOB_ON_NODE, "Optimizer steps that the probe has counted here.")
JOB_STEP_SECONDS = Metric(
    "nccl_job_step_seconds",
    (*JOB_ON_NODE, "unit"),
    "The latest step time, by the probe. Where it sees no step, the time between two collectives.",
)
JOB_SLOWDOWN = Metric(
    "nccl_job_slowdown_ratio",
    JOB_ON_NODE,
    "The step time over its best in this attempt. It stays 1 unless the difference is clear and lasts, and for "
    "checkpoints, evaluation and compiling.",
)
JOB_SLOW = Metric(
    "nccl_job_slow_info",
    (*JOB_ON_NODE, "cause", "reason"),
    "Why the job is slow, where the ranks on this node are enough to tell. The cause is rank, stage, turns or all.",
)
RANK_LATE = Metric(
    "nccl_rank_late_info",
    (*RANK, "activity", "frame", "doing"),
    "Where a rank spends more time than its peers here, or than it did. 0 for checkpoints, evaluation and compiling, "
    "where its peers' DataLoaders are as slow, and where it may only be waiting for its GPU.",
)
RANK_STAGE = Metric(
    "nccl_rank_stage_info", (*RANK, "stage"), "The rank's pipeline stage, where the pipeline has a group of its own."
)

# Goodput
CLAIMED_SECONDS = Metric(
    "nccl_job_claimed_seconds",
    (*JOB_ON_NODE, "slot", "claim"),
    "What this node says of the three minutes that begin at minute `slot` of the hour. The rules make phases of it.",
)
CLAIMED_EVENTS = Metric(
    "nccl_job_claimed_events", (*JOB_ON_NODE, "slot", "event"), "The saves and failures in those three minutes."
)
CLAIMED_RANKS = Metric("nccl_job_claimed_ranks", JOB_ON_NODE, "The ranks here to which the claims apply.")
STEPS_BEGAN = Metric(
    "nccl_attempt_start_timestamp_seconds",
    JOB_ON_NODE,
    "When the attempt began whose steps are logged here. It gives way to the next attempt only after a minute.",
)
STEPS_MOVED = Metric("nccl_attempt_last_progress_timestamp_seconds", JOB_ON_NODE, "That attempt's last progress.")
STEPS_FINISHED = Metric("nccl_attempt_finished_info", JOB_ON_NODE, "1 once it has run to the end of its program.")
RESUMED_STEP = Metric("nccl_attempt_resumed_step", JOB_ON_NODE, "The step at which it began, by estimate.")
REACHED_STEP = Metric(
    "nccl_attempt_reached_step",
    JOB_ON_NODE,
    "Its last logged step, and an estimate of those since. 0 if the log's numbers have started again within it.",
)
TRAINING_PER_STEP = Metric("nccl_attempt_step_seconds", JOB_ON_NODE, "Its time in training, for each step.")

# Latency
DURATION = Metric(
    "nccl_collective_duration_seconds",
    (*JOB, "op", "size_class", "method"),
    "A sample of collective durations. The method is inspector, gpu_timing or host_poll.",
    is_histogram=True,
)
BUS_BANDWIDTH = Metric(
    "nccl_collective_bus_bandwidth_bytes_per_second",
    (*JOB, "op", "size_class"),
    "Bus bandwidth of the last operation that NCCL Inspector logged.",
)

# Failures
LAST_FAILURE = Metric(
    "nccl_last_failure_timestamp_seconds", (*JOB, "cause"), "When the job's logs last showed a failure."
)
LAST_TIMEOUT = Metric("nccl_last_timeout_timestamp_seconds", JOB, "When a timeout was last logged.")
FAILURE_SUSPECT = Metric(
    "nccl_failure_suspect_info", (*RANK, "cause"), "A rank that the logs on this node blame for the failure."
)
MIXED_WORLDS = Metric(
    "nccl_job_mixed_worlds_info", JOB_ON_NODE, "1 while live ranks of several launches share this name here."
)
JOB_UNWATCHED = Metric(
    "nccl_job_unwatched_info",
    (*JOB_ON_NODE, "reason"),
    "1 while a hang of this running job would not be seen from this node.",
)
RECORDER_UNREADABLE = Metric(
    "nccl_recorder_unreadable_info",
    (*JOB_ON_NODE, "torch", "reason"),
    "1 while a rank here has the probe, and it cannot read PyTorch's recorder.",
)
QUOTED_TIMEOUTS = Metric(
    "nccl_quoted_timeouts_info", JOB_ON_NODE, "1 if the timeouts in the job's logs here are only quotations."
)
REPLAYED_FAILURE = Metric(
    "nccl_replayed_failure_timestamp_seconds",
    JOB_ON_NODE,
    "The time of a failure that was in the log before the daemon read it, where no rank of the job has been seen.",
)
FAILED_LINK = Metric(
    "nccl_failed_link_timestamp_seconds",
    (*JOB_ON_NODE, "peer", "adapter"),
    "The ends of up to four RDMA transfers that NCCL logged as failed, and when the job last logged an error.",
)

# Stalls. Apart from the threshold and the counter, these exist only while ranks make no progress.
STALL_THRESHOLD = Metric(
    "nccl_stall_threshold_seconds", JOB_ON_NODE, "How long a rank of the job may go without progress."
)
HALTED = Metric(
    "nccl_halted_info",
    (*RANK_ON_NODE, "state", "basis", "fault", "frame"),
    "A busy, stuck, unresponsive or exited rank that was not already waiting when it stopped or ended. "
    "The fault is job, infrastructure or unknown; the frame is its innermost line of user code, where known.",
)
HALTED_SEQNUM = Metric(
    "nccl_halted_seqnum",
    (*RANK_ON_NODE, "group", "state"),
    "The last collective that a halted or computing rank completed, in each of its groups. Needs the probe.",
)
AWAITED_SEQNUM = Metric(
    "nccl_awaited_seqnum", (*JOB_ON_NODE, "group"), "The highest collective that this node's ranks wait in."
)
AWAITED_PEER = Metric(
    "nccl_awaited_peer", RANK_ON_NODE, "1 for each rank that this node's ranks wait to send to or receive from."
)
AWAITED_BATCH_PEER = Metric(
    "nccl_awaited_batch_peer",
    RANK_ON_NODE,
    "1 for each of the several peers of an unfinished batch of sends and receives. Not all of them need be late.",
)
REACHED_SEQNUM = Metric(
    "nccl_reached_seqnum", (*JOB_ON_NODE, "group"), "The highest collective that a rank here has completed."
)
UNCOUNTED_SEQNUM = Metric(
    "nccl_uncounted_seqnum",
    (*RANK_ON_NODE, "group"),
    "The last collective that a rank enqueued, where its watchdog has stopped counting two or more of them.",
)
CALL = Metric(
    "nccl_waiting_call_group_size",
    (*RANK_ON_NODE, "collective", "place", "op", "shape", "frame"),
    "A waiting rank's oldest unfinished collective in a group. The place is first for the one that it called earliest, "
    "which has its line of code, and otherwise later. The value is the group's size.",
)
CALL_GROUP = Metric(
    "nccl_waiting_call_group_info",
    (*JOB_ON_NODE, "collective", "title"),
    "PyTorch's description of the group of such a collective, and its members.",
)
CYCLE = Metric(
    "nccl_cycle_info",
    (*JOB_ON_NODE, "place", "text"),
    "A cycle of waits that lies wholly on this node, with one series for each call on it, in words.",
)
CALL_ORDER = Metric(
    "nccl_waiting_call_order",
    (*JOB_ON_NODE, "one", "other"),
    "1 if ranks here wait in one collective and come to the other after it, -1 for the reverse, 0 for both. "
    "Where a group lies wholly on this node, only a 0 is given.",
)
SIGN_RANKS = Metric(
    "nccl_sign_ranks",
    (*JOB_ON_NODE, "sign"),
    "Ranks on this node that bear a sign: waiting, waiting_unseen, started, start_unseen, spinning, "
    "spinning_long, connecting or hardware_unseen.",
)
SIGN = Metric(
    "nccl_sign_info",
    (*RANK_ON_NODE, "sign", "basis", "fault", "frame"),
    "A rank that bears a sign which may tell against it: unstarted, unwatched, computing or late.",
)
UNSURE_WAIT_START = Metric(
    "nccl_unsure_wait_start_timestamp_seconds", JOB_ON_NODE, "Since when ranks here are spinning or connecting."
)
UNSURE_WAIT_TIMEOUT = Metric(
    "nccl_unsure_wait_timeout_seconds", JOB_ON_NODE, "The shortest timeout of such ranks, where it is known."
)
BREAKDOWN = Metric(
    "nccl_breakdown_info",
    (*RANK_ON_NODE, "device", "what"),
    "A port in use or a GPU that broke down as this node's ranks stopped. The rank is that of the GPU, or empty.",
)
WAITING_RANKS = Metric(
    "nccl_waiting_ranks",
    (*JOB_ON_NODE, "op", "basis"),
    "Waiting ranks on this node, by the operation that they wait in (unknown where it cannot be seen).",
)
EXCUSED = Metric(
    "nccl_excused_seconds",
    (*RANK_ON_NODE, "reason", "frame"),
    "How long a rank has stood still, where that may be no hang. The reason is debugger, input or usual_wait.",
)
LONGEST_WAIT = Metric(
    "nccl_longest_wait_seconds", RANK_ON_NODE, "The longest wait at a halted rank's line that has ended by itself."
)
FEED_LEFT = Metric(
    "nccl_feed_wait_left_seconds",
    JOB_ON_NODE,
    "How much longer the ranks here may wait for one that awaits input. It is 0 unless they all wait to be fed.",
)
STALL_START = Metric(
    "nccl_stall_start_timestamp_seconds", JOB_ON_NODE, "The last progress of the rank that has waited longest."
)
STALL_TIMEOUT = Metric(
    "nccl_stall_timeout_seconds",
    JOB_ON_NODE,
    "The shortest timeout of the operations waited in. Absent where it is not known.",
)
STALL_SUSPECT = Metric(
    "nccl_stall_suspect_info",
    (*RANK_ON_NODE, "cause"),
    "A suspect by this node's own view. The cause is its state, or else that of the stall.",
)
STALL_CAUSE = Metric(
    "nccl_stall_cause_info", (*JOB_ON_NODE, "cause"), f"The cause by this node's own view: {', '.join(STALL_CAUSES)}."
)
STALLED_GPU_SECONDS = Metric(
    "nccl_stalled_gpu_seconds_total",
    ("training_namespace", "cause"),
    "Time that this node's ranks spent in stalls, one GPU to a rank. It outlives the job.",
)

# The exporter
BUILD_INFO = Metric("nccl_exporter_build_info", ("version", "node"), "The exporter's version and node.")
ADDRESS = Metric(
    "nccl_exporter_address_info", ("address",), "Where `inspect` reaches the daemon, if --web.advertise-ip is set."
)
TIME = Metric("nccl_exporter_time_seconds", (), "The node's clock at the scrape, by which the rules correct its times.")
COLLECTOR_UP = Metric("nccl_exporter_collector_up", ("collector",), "1 while the collector works.")
COLLECTOR_EXPECTED = Metric(
    "nccl_exporter_collector_expected",
    ("collector",),
    "0 where the node has nothing for the collector to read, so that down is no fault.",
)
COLLECTOR_LAST_SUCCESS = Metric(
    "nccl_exporter_collector_last_success_timestamp_seconds", ("collector",), "When the collector last worked."
)
DROPPED = Metric(
    "nccl_exporter_dropped_total", ("collector", "reason"), "Input that was unreadable, bad or past a limit."
)
LOG_FILES = Metric("nccl_exporter_log_files", (), "Log files being followed.")
LOG_READ_BYTES = Metric("nccl_exporter_log_read_bytes_total", (), "Bytes read from logs.")
LOG_UNREAD_BYTES = Metric("nccl_exporter_log_unread_bytes", (), "Bytes written to logs and not yet read.")
