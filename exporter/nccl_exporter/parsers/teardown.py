"""Whether a log ends as a failing job leaves it. Only then does the file's time tell when the job failed."""

import re

_TEARDOWN = re.compile(
    rb"^(?:\s|frame #|={5}|-{5}|srun:|slurmstepd:|Traceback)|\[(?:rank|default)\d"
    rb"|(?i:error|exception|time ?out|timed out|terminat|abort|killed|signal|exit ?code|failed|core dumped)"
)


def ends_in_teardown(text: bytes) -> bool:
    return _TEARDOWN.search(text[-4096:].rstrip().rpartition(b"\n")[2]) is not None
