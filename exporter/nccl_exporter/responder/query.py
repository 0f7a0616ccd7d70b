"""The filters in a URL, which the overview and the API share."""

from collections.abc import Mapping
from datetime import UTC, date, datetime, timedelta
from typing import NamedTuple
from urllib.parse import urlencode

from nccl_exporter.parsers.durations import parse_duration
from nccl_exporter.responder.store.search import Choice

FILTERS = ("namespace", "job", "node", "against", "lost_node", "gpu", "line", "cause", "outcome", "result")


class Query(NamedTuple):
    words: dict[str, str]  # as they were given, less the paging
    choice: Choice
    limit: int
    before: int
    whole_table: str  # the one table of the overview to show, with all its rows

    @property
    def has_dates(self) -> bool:
        return bool(self.words["from"] or self.words["to"])

    def link(self, **changes: object) -> str:
        return "?" + urlencode({name: value for name, value in (self.words | changes).items() if value})


def parse_query(given: Mapping[str, str], now: float, period: str, limit: int) -> Query:
    """`period` and `limit` are the defaults. Dates are in UTC, include both ends, and win over a period."""
    words = {name: given.get(name, "").strip() for name in (*FILTERS, "period", "from", "to")}
    # A form that shows dates has this field, and then a period in it is the later choice.
    if given.get("had_dates") and words["period"]:
        words["from"] = words["to"] = ""
    words["period"] = words["period"] or period
    if words["from"] or words["to"]:
        since, until = _midnight(words["from"]), _midnight(words["to"], days_later=1)
    else:
        since, until = 0 if words["period"] == "all" else now - parse_duration(words["period"]), 0
    choice = Choice(since=since, until=until, **{name: words[name] for name in FILTERS})
    return Query(
        words, choice, min(_number(given, "limit") or limit, limit), _number(given, "before"), given.get("table", "")
    )


def _midnight(text: str, days_later: int = 0) -> float:
    if not text:
        return 0
    try:
        day = date.fromisoformat(text) + timedelta(days_later)
    except (ValueError, OverflowError):
        raise ValueError(f"{text!r} is not a date such as 2026-01-31") from None
    return datetime(day.year, day.month, day.day, tzinfo=UTC).timestamp()


def _number(given: Mapping[str, str], name: str) -> int:
    text = given.get(name) or "0"
    if not (text.isascii() and text.isdigit() and len(text) < 19):
        raise ValueError(f"{name} must be a whole number")
    return int(text)
