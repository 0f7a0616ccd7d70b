"""Python's tracebacks: any exception that no other table knows is the application's own."""

import re

from nccl_exporter.events.logs import Cause, Fault, Role, Severity
from nccl_exporter.parsers.patterns.rules import Context, Match, Rule, is_source_code, is_warning

_NAME_START = re.compile(rb"(?:[A-Z][A-Za-z0-9]{0,60})?$")
_MODULE_PATH = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_."
# With no traceback above it, an exception counts only where a message begins, and not inside a sentence.
_PROSE = re.compile(rb"[A-Za-z]{2} [a-z]{2}|[a-z] $|INFO|[(\"'=]$")
_BY_NAME = {
    "KeyboardInterrupt": (Cause.TERMINATED, Role.WITNESS, "interrupted from the keyboard"),
    "MemoryError": (Cause.HOST_OOM, Role.ORIGIN, "could not allocate host memory"),
    # The other end of a pipe or queue went first.
    "BrokenPipeError": (Cause.APPLICATION_ERROR, Role.VICTIM, "raised BrokenPipeError"),
    "ConnectionResetError": (Cause.APPLICATION_ERROR, Role.VICTIM, "raised ConnectionResetError"),
    "CancelledError": (Cause.APPLICATION_ERROR, Role.VICTIM, "raised CancelledError"),
}


def _excuse(found: Match, context: Context) -> None:
    context.excused = True


def _traceback(found: Match, context: Context) -> Fault | None:
    context.in_traceback = True
    context.excused = context.excused or is_warning(context.head)
    where = context.where
    # Some loggers prefix only the first line.
    if where["rank"] is not None and b"[rank" not in context.head:
        context.quoted = where["rank"], where["local_rank"], where["reprint"]
    if context.excused:
        return None
    # All there is to go by when the log is cut short, or the exception has an unusual name.
    return Fault(cause=Cause.UNKNOWN, role=Role.VICTIM, severity=Severity.ERROR, summary="printed a traceback", **where)


def _exception(ending: str) -> Rule:
    def build(found: Match, context: Context) -> Fault | None:
        head = context.head
        before = head.rstrip(_MODULE_PATH)
        start = _NAME_START.search(head[len(before) :][-61:])
        name = (start[0].decode() if start else "") + ending
        if is_source_code(head) or (name == "Error" and not head.endswith(b".")):
            return None
        if not context.in_traceback and (name == "Exception" or _PROSE.search(before[-80:])):
            return None
        cause, role, summary = _BY_NAME.get(name, (Cause.APPLICATION_ERROR, Role.ORIGIN, f"raised {name}"))
        if context.excused or is_warning(before):
            role, severity = Role.VICTIM, Severity.HINT
        else:
            severity = Severity.ERROR
        message = (found["message"] or b"").decode(errors="replace").strip()
        return Fault(cause=cause, role=role, severity=severity, summary=summary, message=message, **context.where)

    # The lookahead leaves the message for other rules to search.
    return Rule(ending, r"(?=: ?(?P<message>.{0,240})|\s*$)", build, is_fallback=True)


RULES = (
    Rule("Traceback (most recent call last)", "", _traceback),
    Rule("Exception ignored ", "", _excuse),
    Rule("--- Logging error ---", "", _excuse),
    Rule("Error in atexit._run_exitfuncs", "", _excuse),
    Rule("A matching Triton is not available", "", _excuse),
    *map(_exception, ("Error", "Exception", "KeyboardInterrupt", "StopIteration")),
)
