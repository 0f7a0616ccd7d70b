"""Turns a fuzzer's bytes into edits of a JSON document, since few changes of its own bytes leave JSON sound.

An edit picks a field first and its places second, so a field that comes once is tried as often as one in a long list.
"""

import json
from collections import defaultdict
from contextlib import suppress
from functools import lru_cache

EDIT_BYTES, MOST_EDITS = 4, 6
LONGEST = EDIT_BYTES * MOST_EDITS
# Most lie just within some field's bounds, since a value that is refused goes no further.
_WHOLE = (0, 1, 2, 3, 7, 100, 10**6, 2**24 - 1, 2**31, 2**62, -1)
_NUMBERS = (*_WHOLE, 5e-324, 1e-300, 1e-9, 1e-3, 0.3, 0.999, 30.0, 1e9, 1e12)
_ACTIVITIES = ("data", "feeding", "gc", "call", "communication", "checkpoint", "other")
_TEXTS = ("", "0", "\x1b<", "\n\u202e", "x" * 1024, "stuck", "exited", "waiting", "paused", *_ACTIVITIES)
_FIGURES = ("NaN", "+Inf", "-Inf", "1e308", "-1e308", "5e-324", "-1", "0", "3", "1e15")  # as Prometheus writes them
_ANY = (None, True, False, 0, 2**63, 1e308, -1e308, 0.5, "", "\x1b<", [], [0], {})
_LEFT_OUT = object()


def _paths(value, path=()):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield (*path, key)
        yield from _paths(value[key], (*path, key))


@lru_cache(maxsize=32)
def fields_of(document):
    """The places of each field. Places in lists, and numbers that serve as keys, do not tell fields apart."""
    fields = defaultdict(list)
    for path in _paths(json.loads(document)):
        name = ".".join("*" if str(key).isdecimal() else key for key in path)
        # The last place in a list is kept apart while it is small, for the sake of tuples.
        fields[name + (str(path[-1]) if isinstance(path[-1], int) and path[-1] < 4 else "")].append(path)
    return dict(fields)


def _replacement(old, choice):
    if choice >= 224:
        return (*_ANY, _LEFT_OUT)[choice % (len(_ANY) + 1)]
    if isinstance(old, bool):
        return not old
    if isinstance(old, str):
        is_figure = old.replace(".", "").isdecimal() and choice % 2
        values, choice = _FIGURES if is_figure else _TEXTS, choice // 2
    elif isinstance(old, list):
        values = ([], old[:1], old[1:], old[::-1], old[:1] * len(old), old * 2, _LEFT_OUT)
    elif isinstance(old, dict):
        renamed = ({key: next(iter(old.values()), 0)} for key in ("0", str(2**62), "\x1b<"))
        values = ({}, None, _LEFT_OUT, *renamed)
    elif isinstance(old, float):
        values = (*_NUMBERS, old / 2, old * 2, old - 100, old + 100)
    else:
        values = (*_WHOLE, True, 1e-9, 0.5) if old is None else _WHOLE
    return values[choice % len(values)]


def _chosen(places, choice):
    """All, those before or after some point, or one."""
    kind, point = choice % 4, choice // 4 * len(places) // 64
    return (places, places[: point + 1], places[point:], places[point : point + 1])[kind]


def edited_tree(document, data):
    tree, fields = json.loads(document), list(fields_of(document).values())
    for start in range(0, min(len(data), LONGEST) - EDIT_BYTES + 1, EDIT_BYTES):
        high, low, where, choice = data[start : start + EDIT_BYTES]
        for *way, key in reversed(_chosen(fields[(high * 256 + low) % len(fields)], where)):
            with suppress(LookupError, TypeError):  # An earlier edit has taken the place away.
                holder = tree
                for step in way:
                    holder = holder[step]
                new = _replacement(holder[key], choice)
                if new is _LEFT_OUT:
                    del holder[key]
                else:
                    holder[key] = json.loads(json.dumps(new)) if isinstance(new, list | dict) else new
    return tree


def edited(document, data):
    """An input that is longer than any list of edits is taken as the document itself."""
    return data if len(data) > LONGEST and data.startswith(b"{") else json.dumps(edited_tree(document, data)).encode()
