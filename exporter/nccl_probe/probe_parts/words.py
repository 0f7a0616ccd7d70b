"""The telling words on the line that a frame is at. A C call has no frame of its own, so only they tell what it is."""

from __future__ import annotations

import dis
from types import CodeType

from .frames import GET, POLLED_NAMES, POLLING, TELLING_WORDS

# A longer loop does more than wait.
_LONGEST_POLLING_LOOP = 48


def words_at(code: CodeType, offset: int) -> list[str]:
    """Those that the line has used up to that instruction."""
    line_starts = dict(dis.findlinestarts(code))
    words: list[str] = []
    name = attribute = ""
    for instruction in dis.get_instructions(code):
        if instruction.offset > offset:
            break
        if instruction.offset in line_starts:
            words, attribute = [], ""
        name = instruction.opname
        if _loaded_name(instruction) in TELLING_WORDS:
            words.append(instruction.argval)
        if name in ("LOAD_ATTR", "LOAD_METHOD"):
            attribute = instruction.argval
    if name in ("BEFORE_WITH", "SETUP_WITH"):
        return ["with"]
    if name.startswith("JUMP"):
        return ["loop"]
    if attribute == GET:
        words.append(GET)
    if "sleep" in words and _is_in_polling_loop(code, offset):
        words.append(POLLING)
    return sorted(set(words))


def _loaded_name(instruction: dis.Instruction) -> object:
    return instruction.argval if instruction.opname.startswith("LOAD_") and instruction.opname != "LOAD_CONST" else None


def _is_in_polling_loop(code: CodeType, offset: int) -> bool:
    instructions = list(dis.get_instructions(code))
    for jump in instructions:
        if "JUMP" in jump.opname and jump.argval <= offset < jump.offset:
            loop = [each for each in instructions if jump.argval <= each.offset <= jump.offset]
            return len(loop) <= _LONGEST_POLLING_LOOP and any(_loaded_name(each) in POLLED_NAMES for each in loop)
    return False
