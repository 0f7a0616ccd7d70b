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
