"""Random histories of one log, against a model of the lines that must come out."""

import itertools
import os
import shutil
import tempfile
import time
from collections import Counter
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from tests.support.logs import Tailer, append, open_under

BANNER = "every generation starts alike"


class LogHistory(RuleBasedStateMachine):
    @initialize(pattern=st.sampled_from(["", "*.log", "a.log*", "a.log"]))
    def start(self, pattern):
        self.folder = Path(tempfile.mkdtemp())
        self.pattern = self.folder / pattern
        self.log = self.folder / "a.log"
        self.numbers = itertools.count()
        self.epoch = time.time()
        self.tailer = None
        self.owed = []
        self.begin_file()
        self.restart()

    def write_to(self, path, *lines):
        append(path, "".join(f"{line}\n" for line in lines))
        # The file system's clock is too coarse to order what happens within a millisecond.
        os.utime(path, (0, self.epoch + next(self.numbers) / 100))
        self.owed += lines

    def begin_file(self):
        self.current = [BANNER, f"file {next(self.numbers)}"]
        self.write_to(self.log, *self.current)
        self.seen = False

    def shift_copies(self):
        for number in sorted((int(path.suffix[1:]) for path in self.folder.glob("a.log.*")), reverse=True):
            os.rename(f"{self.log}.{number}", f"{self.log}.{number + 1}")
        self.renamed = None
        return Path(f"{self.log}.1")

    @rule(count=st.integers(1, 40))
    def write(self, count):
        lines = [f"line {next(self.numbers)}" for _ in range(count)]
        self.write_to(self.log, *lines)
        self.current += lines

    @rule()
    def write_across_a_poll(self):
        append(self.log, "half")
        self.poll()
        self.write_to(self.log, " and half")
        self.owed[-1] = "half and half"
        self.current.append("half and half")

    @rule()
    def rotate(self):
        self.renamed = self.log.rename(self.shift_copies())
        self.begin_file()

    @precondition(lambda self: self.renamed)
    @rule()
    def write_to_the_renamed_file(self):
        self.write_to(self.renamed, f"late {next(self.numbers)}")

    @precondition(lambda self: self.seen)
    @rule()
    def delete_and_recreate(self):
        self.log.unlink()
        self.begin_file()

    @rule(copy=st.booleans())
    def truncate(self, copy):
        self.poll()  # What is unread at a truncation is the documented loss.
        if copy:
            shutil.copy(self.log, self.shift_copies())
        os.truncate(self.log, 0)
        self.begin_file()
        self.poll(30)

    @rule()
    def restart(self):
        if self.tailer:
            self.tailer.close()
        self.tailer = Tailer(self.pattern)
        self.owed, self.renamed = list(self.current), None
        self.poll()

    @rule()
    def poll(self, seconds=15):
        lines = self.tailer.tick(seconds)
        assert Counter(lines) == Counter(self.owed)
        assert self.tailer.health.up
        self.owed, self.seen = [], True

    def teardown(self):
        if hasattr(self, "folder"):
            self.poll()
            self.tailer.close()
            assert open_under(self.folder) == []
            shutil.rmtree(self.folder)


TestLogHistory = LogHistory.TestCase
TestLogHistory.settings = settings(max_examples=120, stateful_step_count=30)
