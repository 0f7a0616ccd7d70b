"""Which thread, and which of its lines, the engineer is shown."""

import pytest

from nccl_exporter.events.probe import Frame
from nccl_exporter.parsers.frames import at_a_batch, user_frame
from nccl_probe.probe_parts.frames import likely_trainer
from tests.support.ranks import C10D, USER

SITE = "/venv/lib/python3.11/site-packages"
QUEUE = Frame("/usr/lib/python3.11/queue.py", "get", 180)
JOIN = Frame("/usr/lib/python3.11/threading.py", "join", 1119)
BARRIER = Frame(C10D, "barrier", 1)
HTTP = Frame(f"{SITE}/urllib3/connection.py", "getresponse", 5)
WRAPPER = Frame(f"{SITE}/transformers/utils/generic.py", "wrapper", 3)
SAVE = Frame(f"{SITE}/transformers/trainer.py", "_save_checkpoint", 7)
TRAIN = Frame(f"{SITE}/transformers/trainer.py", "train", 9)
WORKER = Frame(f"{SITE}/torch/utils/data/_utils/worker.py", "_worker_loop", 349)
RAY = Frame(f"{SITE}/ray/_private/worker.py", "main_loop", 1)
LOGGER = Frame("/work/metrics.py", "report", 3)


@pytest.mark.parametrize(
    ("frames", "line"),
    [
        ((), ""),
        ((QUEUE, BARRIER, HTTP, USER), "train.py:17 in main"),
        ((QUEUE, USER, SAVE, TRAIN, LOGGER), "train.py:17 in main"),
        ((Frame("/tmp/torchinductor_me/ab/cabcdef.py", "call", 412), USER), "train.py:17 in main"),
        ((Frame(f"/scratch/cache/x7/cx7{'k' * 49}.py", "call", 412), USER), "train.py:17 in main"),
        ((Frame("<eval_with_key>.4", "forward", 8), USER), "train.py:17 in main"),
        ((Frame("/work/on/config.py", "load", 2), USER), "config.py:2 in load"),
        ((Frame("<string>", "<module>", 1),), "<string>:1 in <module>"),
        (
            (HTTP, WRAPPER, SAVE, TRAIN, USER),
            "trainer.py:7 in _save_checkpoint (transformers, called from train.py:17)",
        ),
        (
            (HTTP, SAVE, TRAIN, Frame("/venv/bin/tune", "<module>", 8)),
            "trainer.py:7 in _save_checkpoint (transformers)",
        ),
    ],
)
def test_the_line_is_the_jobs_own_or_the_frameworks_most_telling(frames, line):
    assert user_frame(frames) == line


def test_a_worker_shows_its_own_frames_only_while_it_is_at_a_batch():
    assert at_a_batch((QUEUE, LOGGER, WORKER, USER)) == (QUEUE, LOGGER)
    assert at_a_batch((QUEUE, WORKER, USER)) == at_a_batch((USER,)) == ()


@pytest.mark.parametrize(
    ("stacks", "trainer"),
    [
        ([[RAY], [QUEUE], [USER, RAY]], 2),
        ([[JOIN, USER], [LOGGER, LOGGER, LOGGER], [BARRIER, USER]], 2),
        ([[QUEUE, USER], [LOGGER, LOGGER, LOGGER]], 0),
        ([[USER], [BARRIER, LOGGER]], 0),
        ([[SAVE, TRAIN], [QUEUE]], 0),
    ],
)
def test_a_side_thread_trains_only_if_the_main_one_plainly_does_not(stacks, trainer):
    assert likely_trainer([[(frame.file, frame.function) for frame in stack] for stack in stacks]) == trainer
