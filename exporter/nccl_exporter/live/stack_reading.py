"""What a stack says: whether the host is blocked on communication, awaits input, or is in a debugger."""

from collections.abc import Sequence
from typing import Literal

from nccl_exporter.events.probe import Frame, Stack
from nccl_probe.probe_parts.frames import COMMUNICATION_FILES, DISPATCHER_FILES, GET, SOCKET_WORDS, Place, is_standard
from nccl_probe.probe_parts.waits import is_in_input_code, loads_or_saves, seems_to_await_input

Blocked = Literal["communication", "elsewhere", "unsure"]

# A rank that waits on NCCL keeps its GPU fully busy.
SPINNING_GPU = 0.9
_IDLE_GPU = 0.02
_NO_WAITS = ("running", "file", "other")
# Files and functions that run only while a debugger or an embedded shell waits for a person.
_PROMPTS = (
    ("pdb.py", "interaction"),
    ("/pdbpp.py", "interaction"),
    ("/debugger.py", "interaction"),  # pudb, ipdb
    ("/pydevd.py", "do_wait_suspend"),  # VS Code, PyCharm
    ("/pydevd.py", "_do_wait_suspend"),
    ("/pydevd.py", "wait_for_ready_to_run"),
    ("/debugpy/public_api.py", "wait_for_client"),
    ("/debugpy/server/api.py", "__call__"),
    ("/rpdb.py", "listen"),  # Ray
    ("/remote_pdb.py", "__init__"),
    ("/code.py", "raw_input"),
    ("/interactiveshell.py", "prompt_for_code"),
)


def _places(frames: Sequence[Frame]) -> list[Place]:
    return [(frame.file, frame.function) for frame in frames]


def is_in_debugger(stack: Stack) -> bool:
    return any(
        frame.function == name and frame.file.endswith(file) for frame in stack.frames for file, name in _PROMPTS
    )


def awaits_input(stack: Stack, main_call: str) -> bool:
    """Of a rank that waits for no other. A DataLoader or a checkpoint that stands still has no such excuse."""
    places, of_thread = _places(stack.frames), _places(stack.thread_frames)
    is_blocked = seems_to_await_input(places, stack.words) or is_in_input_code(of_thread)
    return (is_blocked or _is_in_input_call(stack, main_call)) and not loads_or_saves([*places, *of_thread])


def _is_in_input_call(stack: Stack, main_call: str) -> bool:
    # The store waits on a socket too, and a backend has a `recv` too, so it takes both signs.
    uses_own_socket = main_call == "socket" and not set(SOCKET_WORDS).isdisjoint(stack.words)
    return main_call == "input" or uses_own_socket or (main_call == "futex" and GET in stack.words)


def is_plainly_elsewhere(stack: Stack) -> bool:
    """The training thread runs Python, sleeps, takes a lock, or is in the standard library or a messaging one."""
    is_telling = not {"sleep", "acquire", "with"}.isdisjoint(stack.words)
    top = _places(stack.frames[:1])
    return stack.interpreting or is_telling or any(is_standard(file) for file, _ in top) or is_in_input_code(top)


def may_be_in_the_driver(stack: Stack) -> bool:
    """A C call has no frame, so any that the line's words do not explain could be a GPU call."""
    return not is_plainly_elsewhere(stack) and set(SOCKET_WORDS).isdisjoint(stack.words)


def main_thread_communicates(stack: Stack) -> bool:
    """`stack.blocked` is true of any thread, such as one that saves a checkpoint."""
    file = next((frame.file for frame in stack.frames if not frame.file.endswith(DISPATCHER_FILES)), "")
    is_in_a_wait = any(word.startswith("wait") for word in stack.words) and not is_plainly_elsewhere(stack)
    return file.endswith(COMMUNICATION_FILES) or "torch/autograd/" in file or is_in_a_wait


def blocked_on(
    stack: Stack, *, backend: str, main_call: str, gpu_utilization: float | None, nothing_pending: bool
) -> Blocked:
    """`nothing_pending` says that the recorder, read during this pause, showed no unfinished operation."""
    if stack.blocked:
        return "communication"
    if not stack.frames:
        return "unsure"
    top = stack.frames[0]
    plainly_elsewhere = main_call == "sleep" or _is_in_input_call(stack, main_call) or is_plainly_elsewhere(stack)
    if backend == "gloo":
        # A gloo wait is always on a futex, and a store's is on a socket.
        if plainly_elsewhere or main_call in _NO_WAITS:
            return "elsewhere"
        in_backward = "torch/autograd/" in top.file and main_call == "futex"
        return "communication" if in_backward and not nothing_pending else "unsure"
    # A rank that makes a communicator spins with an idle GPU. Compiled code gets there by the dispatcher alone.
    if (stack.launching or top.file.endswith(DISPATCHER_FILES)) and not plainly_elsewhere:
        return "communication" if (gpu_utilization or 0) >= SPINNING_GPU else "unsure"
    # On a GPU any call may block behind a collective, and a DataLoader may block behind such a call.
    if nothing_pending and plainly_elsewhere:
        return "elsewhere"
    if gpu_utilization is None:
        return "unsure"
    if gpu_utilization <= _IDLE_GPU and (plainly_elsewhere or main_call in _NO_WAITS):
        return "elsewhere"
    return (
        "communication" if gpu_utilization >= SPINNING_GPU and not (nothing_pending or plainly_elsewhere) else "unsure"
    )
