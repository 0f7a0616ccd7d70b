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
        hits: list[Hit] = []
        lengths, reached = self._lengths, 0

        def note(index: int, _start: int, end: int, _flags: int, _context: object) -> None:
            """Hyperscan calls it in the order of the ends."""
            nonlocal reached
            start = end - lengths[index]
            if start < reached:
                before = len(hits)
                while before and hits[before - 1][1] >= start:
                    before -= 1
                if before and hits[before - 1][2] > start:
                    return
                del hits[before:]
            hits.append((index, start, end))
            reached = end

        with self._scratch_is_free:
            self._database.scan(text, note)
        return hits
