import random
import re

from nccl_exporter.parsers.literal_finder import LiteralFinder
from nccl_exporter.parsers.patterns import RULES


def test_it_finds_what_a_leftmost_longest_regular_expression_does():
    literals = list(dict.fromkeys(rule.literal for rule in RULES))
    finder, reference = (
        LiteralFinder(literals),
        re.compile(b"|".join(map(re.escape, sorted(literals, key=len, reverse=True)))),
    )
    chance = random.Random(1)
    pieces = [*literals, b"\0", b"\xff", b" "]
    for _ in range(200):
        text = b"".join(piece[chance.choice((0, 0, 1, 4)) :] for piece in chance.choices(pieces, k=30))
        assert finder.find(text) == [(literals.index(hit[0]), *hit.span()) for hit in reference.finditer(text)] != []


def test_so_it_does_for_literals_that_overlap_in_every_way():
    chance = random.Random(1)
    literals = list({bytes(chance.choices(b"ab", k=chance.randint(2, 12))): None for _ in range(60)})
    finder, reference = LiteralFinder(literals), re.compile(b"|".join(sorted(literals, key=len, reverse=True)))
    for size in range(0, 3000, 10):
        text = bytes(chance.choices(b"ab ", (9, 9, 1), k=size))
        assert finder.find(text) == [(literals.index(hit[0]), *hit.span()) for hit in reference.finditer(text)]
