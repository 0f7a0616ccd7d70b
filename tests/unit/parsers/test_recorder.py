import contextlib
import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lab.dumps import document, entry, verdict_on
from nccl_exporter import limits
from nccl_exporter.events.positions import Position, Wait
from nccl_exporter.parsers.recorder import looks_like_dump, parse_dump, rank_in_name

DOCUMENT = document(entry(7), entry(8, False), entry(9, False), members={"0": [0, 1]}, status=[(9, 7)])
PICKLE = pickle.dumps(DOCUMENT, 2)
ENCODINGS = {
    "pickle 2": PICKLE,
    "pickle 5": pickle.dumps(DOCUMENT, 5),
    "json": json.dumps(DOCUMENT, sort_keys=True).encode(),
    "indented": json.dumps(DOCUMENT, indent=2).replace("\n", "\r\n").encode(),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_encoding_gives_the_same_summary(encoding):
    assert looks_like_dump(ENCODINGS[encoding][:512])
    (group,) = parse_dump(ENCODINGS[encoding], "trace_1").groups
    assert (group.name, group.members, group.position) == ("0", (0, 1), Position(9, 7))
    line = "distributed_c10d.py:3245 in all_reduce"
    assert group.waits == (
        Wait(
            op="all_reduce", group="0", group_title="ranks 0-1", seq=8, elements=256, dtype="Float", order=8, line=line
        ),
    )


@pytest.mark.parametrize(
    "head", [b"", b"pg_status: ok\n", b'{"log":"pg_status"}', b'{"version": 1}', pickle.dumps({"version": 1})]
)
def test_other_files_are_not_dumps(head):
    assert not looks_like_dump(head)


@pytest.mark.parametrize("wrap", [lambda entries: entries, lambda entries: {"version": "1.4", "entries": entries}])
def test_early_schemas(wrap):
    entries = [{"pg_id": 0, "seq_id": seq, "state": state} for seq, state in ((4, "completed"), (5, "started"))]
    (group,) = parse_dump(pickle.dumps(wrap(entries), 2), "trace_0").groups
    assert (group.name, group.position) == ("0", Position(5, 4))


def test_the_newer_of_two_worlds_counts():
    (group,) = parse_dump(pickle.dumps(document(entry(90, False), entry(3, index=1))), "trace_0").groups
    assert (group.position.enqueued, group.waits) == (3, ())


@pytest.mark.parametrize(
    ("name", "rank"),
    [
        ("/tmp/nccl_trace_rank_12", 12),
        ("job4411_rank3.last4.json", 3),
        ("rank-007_20260101.pkl", 7),
        ("trace_4411_5", 5),
        ("dumps/5.pickle.gz", 5),
        ("rank_6/trace.json", 6),
        ("rank_6/trace_v2.json", 6),
        ("trace.json", None),
        ("trace_node3.json", None),
        ("trace_local_rank_3", None),
        ("trace_20260101.json", None),
        ("trace-2026-01-01.json", None),
    ],
)
def test_rank_in_name(name, rank):
    assert rank_in_name(name) == rank


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (pickle.dumps({"entries": print}, 2), "Python code"),
        (pickle.dumps({"entries": print}, 4), "Python code"),
        (b"\x80\x02X\xff\xff\xff\xff.", "cut short"),
        (PICKLE[:-40], "cut short"),
        (ENCODINGS["json"][:-40], "cut short"),
        (b'{"entries":' + b"[" * 100_000, "nested too deeply"),
        (b'{"entries": [1]}', "damaged"),
        (b'{"version": "3.0", "entries": []}', "schema 3.0"),
        (b"", "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_with_its_cause(data, cause):
    with pytest.raises(ValueError, match=cause):
        parse_dump(data, "trace_0")


@pytest.mark.parametrize("encoding", ["pickle 2", "json"])
def test_too_many_entries(monkeypatch, encoding):
    monkeypatch.setattr(limits, "DUMP_ENTRIES", 2)
    with pytest.raises(ValueError, match="more than 2 entries"):
        parse_dump(ENCODINGS[encoding], "trace_0")


PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text() | st.integers(), inner),
    max_leaves=5,
)


@given(st.sampled_from(list(entry(1))), PLAIN)
def test_any_value_in_any_field_is_judged_or_refused(key, value):
    data = pickle.dumps(document({**entry(1, False), key: value}))
    with contextlib.suppress(ValueError):
        assert verdict_on([parse_dump(data, "trace_0")]).suspects == ()
