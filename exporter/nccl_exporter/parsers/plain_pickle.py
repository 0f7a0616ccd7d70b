"""Reads a pickle of plain data, at a cost that is linear in its size.

Refusing globals does not make the standard unpickler safe: a few bytes can have it allocate gigabytes for its memo,
or hash nested tuples until the stack overflows. Here a key must be a string, and tuples come out as lists.
"""

import struct
from typing import Any

from nccl_exporter import limits

_CONSTANTS = {0x4E: None, 0x88: True, 0x89: False}
_NUMBERS = {0x4D: struct.Struct("<H"), 0x4A: struct.Struct("<i"), 0x47: struct.Struct(">d")}
_STRING_LENGTH_BYTES = {0x58: 4, 0x8C: 1}
_TUPLE_SIZES = {0x29: 0, 0x85: 1, 0x86: 2, 0x87: 3}
_SKIPPED_BYTES = {0x80: 1, 0x95: 8}  # PROTO, FRAME
_CALLS = b"cibRoPQ\x81\x82\x83\x84\x92\x93"
_uint32 = struct.Struct("<I").unpack_from


def load_plain_pickle(data: bytes) -> object:
    try:
        return _run(data)
    except (IndexError, KeyError, TypeError, AttributeError, struct.error):
        raise ValueError("the pickle is cut short or damaged") from None


def _run(data: bytes) -> object:
    # One flat loop, commonest opcodes first: a dump has some 200,000 of them.
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, object] = {}
    push = stack.append
    at = objects = 0
    for _ in range(limits.DUMP_VALUES):
        op = data[at]
        at += 1
        if op == 0x68:  # BINGET
            push(memo[data[at]])
            at += 1
        elif op == 0x6A:  # LONG_BINGET
            push(memo[_uint32(data, at)[0]])
            at += 4
        elif op == 0x4B:  # BININT1
            push(data[at])
            at += 1
        elif op == 0x28:  # MARK
            marks.append(len(stack))
        elif op in _CONSTANTS:
            push(_CONSTANTS[op])
        elif op in _NUMBERS:
            push(_NUMBERS[op].unpack_from(data, at)[0])
            at += _NUMBERS[op].size
        elif op == 0x65:  # APPENDS
            items = _take(stack, marks.pop())
            stack[-1].extend(items)
        elif op == 0x61:  # APPEND
            item = stack.pop()
            stack[-1].append(item)
        elif op == 0x75 or op == 0x73:  # SETITEMS, SETITEM
            items = _take(stack, marks.pop() if op == 0x75 else len(stack) - 2)
            if not set(map(type, items[::2])) <= {str}:
                raise ValueError("the pickle has a key that is not a string")
            stack[-1].update(zip(items[::2], items[1::2], strict=False))
        elif (objects := objects + 1) > limits.DUMP_OBJECTS:  # Most of what follows allocates.
            break
        elif op == 0x5D:  # EMPTY_LIST
            push([])
        elif op == 0x7D:  # EMPTY_DICT
            push({})
        elif op == 0x72:  # LONG_BINPUT
            memo[_uint32(data, at)[0]] = stack[-1]
            at += 4
        elif op == 0x71:  # BINPUT
            memo[data[at]] = stack[-1]
            at += 1
        elif op == 0x94:  # MEMOIZE
            memo[len(memo)] = stack[-1]
        elif op in _STRING_LENGTH_BYTES:
            start = at + _STRING_LENGTH_BYTES[op]
            at = start + int.from_bytes(data[at:start], "little")
            push(data[start:at].decode(errors="replace"))
        elif op == 0x8A:  # LONG1
            start, at = at + 1, at + 1 + data[at]
            push(int.from_bytes(data[start:at], "little", signed=True))
        elif op in _TUPLE_SIZES:
            push(_take(stack, len(stack) - _TUPLE_SIZES[op]))
        elif op == 0x74:  # TUPLE
            push(_take(stack, marks.pop()))
        elif op in _SKIPPED_BYTES:
            at += _SKIPPED_BYTES[op]
        elif op == 0x2E:  # STOP
            return stack.pop()
        elif op in _CALLS:
            raise ValueError("the pickle refers to Python code, which a dump never does")
        else:
            raise ValueError(f"the pickle has the opcode {op:#04x}, which a dump never does")
    raise ValueError("the pickle holds too many values")


def _take(stack: list[Any], start: int) -> list[Any]:
    items = stack[start:]
    del stack[start:]
    return items
