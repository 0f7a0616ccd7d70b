"""The prefilters, which all scanners share."""

from functools import cache
from typing import NamedTuple

from nccl_exporter.parsers.literal_finder import LiteralFinder
from nccl_exporter.parsers.patterns import RULES
from nccl_exporter.parsers.patterns.rules import Repeats, Rule
from nccl_exporter.parsers.progress import NON_FINITE_LITERALS, PROGRESS_LITERALS


class Finders(NamedTuple):
    messages: LiteralFinder
    progress: LiteralFinder
    partial_records: LiteralFinder  # of a container runtime. `in` is several times slower on such common bytes.


@cache
def finders() -> Finders:
    """Builds them at the first call, and raises if that cannot be done."""
    return Finders(*map(LiteralFinder, (list(_rules()), PROGRESS_LITERALS, (b"out P", b"err P"))))


@cache
def rules_of_literal() -> list[list[Rule]]:
    """By a hit's index. A literal with no rule marks a NaN or an infinity."""
    return list(_rules().values())


@cache
def repeats_of_literal() -> list[Repeats]:
    return [rules[0].repeats if rules else Repeats.COUNT for rules in rules_of_literal()]


def _rules() -> dict[bytes, list[Rule]]:
    rules: dict[bytes, list[Rule]] = {literal: [] for literal in NON_FINITE_LITERALS}
    for rule in RULES:
        rules.setdefault(rule.literal, []).append(rule)
    return rules
