import json

import pytest

from nccl_exporter.parsers.stacks import parse_dump
from tests.support.ranks import C10D


def dump(*threads):
    return json.dumps(
        [{"thread_name": name, "frames": [{"name": "f", "filename": file, "line": 1}]} for name, file in threads]
    ).encode()


@pytest.mark.parametrize(
    ("line", "words", "blocked"),
    [("handle.wait()", ("wait",), True), ("time.sleep(1)", ("sleep",), False), ("  with lock:", ("with",), False)],
)
def test_the_line_of_code_tells_what_a_c_call_is(line, words, blocked):
    stack = parse_dump(dump(("MainThread", "train.py")), 1, lambda frame: line)
    assert (stack.words, stack.blocked) == (words, blocked)


def test_any_thread_in_a_collective_blocks_the_rank_and_the_frames_are_the_main_threads():
    stack = parse_dump(dump(("comm", C10D), ("MainThread", "train.py")), 1, lambda frame: "")
    assert (stack.blocked, stack.frames[0].file) == (True, "train.py")


def test_a_wait_of_the_standard_library_is_no_communication():
    assert not parse_dump(dump(("MainThread", "/lib/python3.11/threading.py")), 1, lambda frame: "x.wait()").blocked


@pytest.mark.parametrize("data", [b"", b"[]", b"Error: no such process"])
def test_other_output_is_refused(data):
    with pytest.raises(ValueError, match="py-spy"):
        parse_dump(data, 1, lambda frame: "")


def test_a_method_has_the_name_that_the_probe_gives_it():
    data = json.dumps([{"frames": [{"name": "Samples.__getitem__", "filename": "data.py", "line": 1}]}]).encode()
    assert parse_dump(data, 1, lambda frame: "").frames[0].function == "__getitem__"


@pytest.mark.parametrize(
    ("above", "polls"),
    [
        (["while not os.path.exists(path):"], True),
        (["while not ready():"], True),
        (["while not store.check(keys) and time.time() < deadline:", "    print('waiting')"], True),
        (["while fetch() is None:"], True),
        (["while True:", "    if ready():", "        break"], True),
        (["while True:"], False),
        (["while time.time() < deadline:"], False),
        (["while upload.is_running():"], False),
        (["while not event.is_set():"], False),
        (["while not done():", "    if rank == 1:"], False),
        (["def hang():", "    if rank() != 1:", "        return"], False),
        (["while not ready():", "    pass", "if late:"], False),
    ],
)
def test_a_sleep_polls_in_a_loop_that_asks_until_the_answer_comes(above, polls):
    lines = [*above, "    time.sleep(1)"]
    data = json.dumps([{"frames": [{"name": "f", "filename": "train.py", "line": len(lines)}]}]).encode()
    assert ("polling" in parse_dump(data, 1, lambda frame: lines[frame.line - 1]).words) is polls
