import random

from ahocorasick_rs import BytesAhoCorasick, MatchKind

from nccl_exporter.parsers.many_literals import LiteralFinder
from nccl_exporter.parsers.patterns import RULES


def test_it_finds_what_a_leftmost_longest_automaton_does():
    literals = list(dict.fromkeys(rule.literal for rule in RULES))
    finder, reference = LiteralFinder(literals), BytesAhoCorasick(literals, matchkind=MatchKind.LeftmostLongest)
    chance = random.Random(1)
    pieces = [*literals, b"\0", b"\xff", b" "]
    for _ in range(200):
        text = b"".join(piece[chance.choice((0, 0, 1, 4)) :] for piece in chance.choices(pieces, k=30))
        assert finder.find(text) == reference.find_matches_as_indexes(text) != []
