"""Whether a sleep is part of a loop that only waits for something to come, which may be another rank's work."""

from __future__ import annotations

import dis
from types import CodeType
from typing import Iterator, Sequence

from .frames import NO_ANSWERS, POLLED_NAMES

# A longer loop does more than wait.
_LONGEST_LOOP = 48
_COMPARISONS = ("COMPARE_OP", "CONTAINS_OP", "IS_OP")
_NO_RETURN = ("JUMP_ABSOLUTE", "JUMP_BACKWARD", "JUMP_FORWARD", "RAISE", "RERAISE", "RETURN")

Loop = Sequence[dis.Instruction]


def is_in_polling_loop(code: CodeType, offset: int) -> bool:
    instructions = list(dis.get_instructions(code))
    for jump in instructions:
        if "JUMP" in jump.opname and jump.argval <= offset < jump.offset:
            loop = [each for each in instructions if jump.argval <= each.offset <= jump.offset]
            if len(loop) > _LONGEST_LOOP:
                return False
            return not _names(loop).isdisjoint(POLLED_NAMES) or _asks_until_answered(loop, offset)
    return False


def _names(instructions: Loop) -> set[object]:
    loads = (each for each in instructions if each.opname.startswith("LOAD_") and each.opname != "LOAD_CONST")
    return {each.argval for each in loads}


def _asks_until_answered(loop: Loop, offset: int) -> bool:
    """Whether it sleeps on every turn, until a call returns true or compares as it should.

    `while uploading():` is not counted: what goes on for now is as often the rank's own work.
    """
    sleep = max(index for index, each in enumerate(loop) if each.offset <= offset)
    if any(0 in _following(loop, index) for index in _reached(loop, [0], stop=sleep) - {sleep}):
        return False
    expressions = list(_expressions(loop))
    answers = {part[-1].argval for _, part in expressions if part[-1].opname == "STORE_FAST" and _asks(part)}
    for index, part in expressions:
        test = part[-1].opname
        if "_IF_" not in test or not (_asks(part) or answers & _names(part)):
            continue
        goes_on, jumps = (sleep in _reached(loop, way) for way in ([index + 1], _target(loop, index)))
        sleeps_if_false = jumps == test.endswith("FALSE")
        compares = test.endswith("NONE") or any(each.opname in _COMPARISONS for each in part)
        if goes_on != jumps and (sleeps_if_false or compares):
            return True
    return False


def _asks(expression: Loop) -> bool:
    return any(each.opname.startswith("CALL") for each in expression) and _names(expression).isdisjoint(NO_ANSWERS)


def _expressions(loop: Loop) -> Iterator[tuple[int, Loop]]:
    """Each run of instructions that ends by testing, storing or dropping a value, and where it ends."""
    first = 0
    for index, each in enumerate(loop):
        if "JUMP" in each.opname or each.opname.startswith(("STORE_", "POP_TOP")):
            yield index, loop[first : index + 1]
            first = index + 1


def _target(loop: Loop, index: int) -> list[int]:
    jump = loop[index]
    return [at for at, each in enumerate(loop) if each.offset == jump.argval] if "JUMP" in jump.opname else []


def _following(loop: Loop, index: int) -> list[int]:
    return _target(loop, index) + ([] if loop[index].opname.startswith(_NO_RETURN) else [index + 1])


def _reached(loop: Loop, starts: list[int], stop: int = -1) -> set[int]:
    """The instructions that can run from there on, without leaving the loop or going past `stop`."""
    reached: set[int] = set()
    queue = list(starts)
    for index in queue:
        if index < len(loop) and index not in reached:
            reached.add(index)
            if index != stop:
                queue += _following(loop, index)
    return reached
