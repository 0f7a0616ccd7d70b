"""The telling words on the line that a frame is at. A C call has no frame of its own, so only they tell what it is."""

from __future__ import annotations

import dis
from types import CodeType

from .frames import GET, POLLING, TELLING_WORDS
from .polling import is_in_polling_loop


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
    if "sleep" in words and is_in_polling_loop(code, offset):
        words.append(POLLING)
    return sorted(set(words))


def _loaded_name(instruction: dis.Instruction) -> object:
    return instruction.argval if instruction.opname.startswith("LOAD_") and instruction.opname != "LOAD_CONST" else None
