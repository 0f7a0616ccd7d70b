"""What a Python frame says about a thread. The daemon reads py-spy's stacks by the same lists."""

COMMUNICATION_FILES = (
    "torch/distributed/distributed_c10d.py",
    "torch/distributed/_functional_collectives.py",
    "torch/distributed/rendezvous.py",
    "torch/distributed/utils.py",
    "torch/futures/__init__.py",
    "torch/nn/parallel/distributed.py",
)
# A functional collective reaches the backend through these, and so does any other operator. The caller tells which.
DISPATCHER_FILES = ("torch/_ops.py", "torch/_library/autograd.py")
# Waits in the standard library have Python frames of their own, so any other `wait` is a Work's or a store's.
STANDARD_WAITS = ("/threading.py", "/synchronize.py", "/connection.py")
TELLING_WORDS = ("wait", "wait_tensor", "sleep", "acquire")
