"""How training frameworks announce their start and their end, and the failures that they word themselves."""

from functools import partial

from nccl_exporter.events import summaries
from nccl_exporter.events.logs import Cause, Role, Severity, Stage
from nccl_exporter.parsers.patterns.rules import fault, milestone

_WORLD = r"(?P<world_size>\d{1,7})"
# A launcher sends this to the survivors of any failure.
_signalled = partial(fault, cause=Cause.TERMINATED, role=Role.VICTIM, summary="received SIGTERM")

RULES = (
    milestone("GLOBAL_RANK: ", Stage.SET_UP, then=r"(?P<rank>\d{1,7}), MEMBER: \d{1,7}/" + _WORLD),
    milestone("using world size: ", Stage.SET_UP, then=_WORLD),
    milestone("world_size=", Stage.SET_UP, then=_WORLD + r", (?:worker_count|num_workers_joined)"),
    milestone("store_based_barrier_key:1 with ", Stage.CONNECTED, then=_WORLD),
    milestone("] [c10d] ", Stage.SET_UP, then="(?=The hostname|The client socket|The server)"),
    milestone("***** Running training", Stage.SET_UP),
    milestone("Initializing TorchBackend in DeepSpeed", Stage.SET_UP),
    milestone("Reducer buckets have been rebuilt", Stage.SET_UP),
    milestone("Ignoring this choice", Stage.RECOVERED),  # Inductor, of a kernel that it could not build
    milestone("`Trainer.fit` stopped", Stage.FINISHED),
    milestone("{'train_runtime': ", Stage.FINISHED),
    milestone("[after training is done]", Stage.FINISHED),
    milestone("Training completed", Stage.FINISHED),
    milestone('"key": "run_stop"', Stage.FINISHED),  # MLPerf
    milestone("Final validation metrics: ", Stage.FINISHED),  # verl
    milestone("Reporting training SUCCESS", Stage.FINISHED),
    milestone("worker group successfully finished", Stage.FINISHED),
    _signalled("Received SIGTERM: 15"),
    _signalled("exiting program after receiving SIGTERM"),
    fault(
        "disagreement between rank",
        Cause.COLLECTIVE_MISMATCH,
        Role.WITNESS,
        "ZeRO ranks fetched different parameters",
        then=r"\d",
    ),
    fault(
        "Expected to have finished reduction in the prior",
        Cause.APPLICATION_ERROR,
        Role.ORIGIN,
        summaries.NO_GRADIENT,
        from_trainer=True,
    ),
    fault(
        "Detected KeyboardInterrupt",
        Cause.TERMINATED,
        Role.WITNESS,
        "interrupted from the keyboard",
        severity=Severity.FATAL,
    ),
)
