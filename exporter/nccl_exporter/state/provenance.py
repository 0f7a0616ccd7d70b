"""Whether what a job's logs say of a failure is its own, and new. Only the rules act on it: all of it is counted."""

from collections.abc import Iterable

from nccl_exporter.events.logs import Exit, Fault, LogEvent, Timeout


class Provenance:
    def __init__(self) -> None:
        self._has_quoted = self._has_own = False
        self._has_new_timeout = self._has_new_failure = False

    def note(self, events: Iterable[LogEvent], *, is_new: bool, cannot_be_own: bool) -> None:
        for event in events:
            if self._has_own and self._has_new_timeout:
                return  # Nothing can change either answer.
            if isinstance(event, Timeout):
                if cannot_be_own or event.is_quoted or (event.reprint and self._has_quoted):
                    self._has_quoted = True
                else:
                    self._has_own = True
                if is_new and not event.reprint:
                    self._has_new_timeout = True
            if is_new and not self._has_new_failure:
                self._has_new_failure = isinstance(event, Timeout | Fault | Exit)

    @property
    def only_quotes(self) -> bool:
        return self._has_quoted and not self._has_own

    @property
    def only_replays(self) -> bool:
        """Its failure was in the log before this daemon began to read it. A timeout's teardown may go on."""
        return not (self._has_new_timeout if self._has_own else self._has_new_failure)
