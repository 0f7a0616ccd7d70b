"""Finds hundreds of literals in one pass, with Hyperscan."""

import marshal
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

Hit = tuple[int, int, int]  # the literal's index, start and end

# The compiler takes 35 MiB that the allocator would keep, so it runs in a process of its own.
_COMPILE = """
import marshal, sys
sys.path.insert(0, sys.argv[1])
import hyperscan
literals, database = marshal.load(sys.stdin.buffer), hyperscan.Database()
database.compile(expressions=literals, ids=list(range(len(literals))), literal=True)
sys.stdout.buffer.write(hyperscan.dumpb(database))
"""


class LiteralFinder:
    def __init__(self, literals: Sequence[bytes]) -> None:
        import hyperscan  # Here, so that a broken one costs the daemon only its logs.

        command = [sys.executable, "-I", "-S", "-c", _COMPILE, str(Path(hyperscan.__file__).parents[1])]
        child = subprocess.run(command, input=marshal.dumps(list(literals)), capture_output=True)
        if child.returncode:
            raise RuntimeError(
                f"the log scanner cannot be built: exit code {child.returncode}, {child.stderr[-200:]!r}"
            )
        self._database = hyperscan.loadb(child.stdout, hyperscan.HS_MODE_BLOCK)
        self._database.scratch = hyperscan.Scratch(self._database)
        self._lengths = list(map(len, literals))
        self._scratch_is_free = threading.Lock()

    def find(self, text: bytes) -> list[Hit]:
        """The hits, in order. Of literals that overlap, the leftmost wins, and then the longest."""
        found: list[tuple[int, int, int]] = []
        lengths, note = self._lengths, found.append
        with self._scratch_is_free:
            self._database.scan(text, lambda index, _, end, *__: note((end - lengths[index], -end, index)))
        found.sort()
        hits, reached = [], 0
        for start, negated_end, index in found:
            if start >= reached:
                reached = -negated_end
                hits.append((index, start, reached))
        return hits
