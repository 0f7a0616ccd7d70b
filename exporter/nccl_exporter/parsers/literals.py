"""The prefilters. All scanners share them, and they are built when first needed."""

from functools import cache

from ahocorasick_rs import BytesAhoCorasick, Implementation, MatchKind

from nccl_exporter.parsers.many_literals import Hit, LiteralFinder
from nccl_exporter.parsers.patterns import RULES
from nccl_exporter.parsers.patterns.rules import Repeats, Rule
from nccl_exporter.parsers.progress import NON_FINITE_LITERALS, PROGRESS_LITERALS


def find_messages(text: bytes) -> list[Hit]:
    return _message_finder().find(text)


def find_progress(text: bytes) -> list[Hit]:
    return _progress_finder().find_matches_as_indexes(text)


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


@cache
def _message_finder() -> LiteralFinder:
    return LiteralFinder(list(_rules()))


@cache
def _progress_finder() -> BytesAhoCorasick:
    """These are few and are found often, and Hyperscan calls into Python for each one that it finds."""
    return BytesAhoCorasick(PROGRESS_LITERALS, matchkind=MatchKind.LeftmostLongest, implementation=Implementation.DFA)
