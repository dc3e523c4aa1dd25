import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warmstart.common.packed_strings import PackedStrings
from warmstart.store import list_codec


def encode_test_lists(ids, items, scores, new, now_ms=5):
    lists = np.array(items, "i4"), np.array(scores, "f4"), np.array(new, "i4")
    return list_codec.encode_lists(PackedStrings.from_list([item.encode() for item in ids]), lists, "7", now_ms)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.text(min_size=1), st.floats(-1e6, 1e6)), min_size=1, max_size=5))
def test_ids_round_trip_and_scores_keep_three_digits(entries):
    ids, scores = zip(*entries, strict=True)
    rows = list(range(len(ids)))
    (value,) = encode_test_lists(ids, [[*rows, -1]], [[*scores, 0]], [[0] + [-1] * len(ids)])

    expected = {"items": list(ids), "new": [ids[0]], "model": "7", "updated_at": 5}
    assert json.loads(value) == expected | {"scores": pytest.approx(scores, rel=0.0051, abs=6e-7)}
    packed_ids = PackedStrings.from_list([item.encode() for item in ids])
    values_with_next = list_codec.append_id_lists(
        [value, value], "next", packed_ids, np.array([[*rows[::-1], -1], [-1] * (len(ids) + 1)], "i4")
    )
    assert list(map(json.loads, values_with_next)) == [
        json.loads(value) | {"next": next_ids} for next_ids in (list(ids[::-1]), [])
    ]
    assert all(
        list_codec.find_values_containing([None, value], [quoted_id]) == [1]
        for quoted_id in list_codec.encode_quoted_ids(packed_ids, rows)
    )
    absent_ids = [b'"absent-%d"' % n for n in range(100)]
    assert list_codec.find_values_containing([value], absent_ids) == []
    assert all(
        list_codec.find_values_containing([None, value], [*absent_ids, quoted_id]) == [1]
        for quoted_id in list_codec.encode_quoted_ids(packed_ids, rows)
    )


def test_digest_depends_on_ids_order_and_list_salts():
    def compute_digest(items, new=(-1, -1), salts=(1, 2), hashes=(10, 20)):
        lists = (np.array([[first, [-1, -1]]], "i4") for first in (items, new))
        return list_codec.compute_list_digests(np.array(hashes, "u8"), *lists, np.array(salts, "u8"))[0]

    assert compute_digest([0, 1]) == compute_digest([1, 0], hashes=(20, 10))  # the same ids at another worker's rows
    other_digests = (
        compute_digest([1, 0]),
        compute_digest([0, -1]),
        compute_digest([0, -1], [1, -1]),
        compute_digest([0, 1], salts=(3, 2)),
    )
    assert len({compute_digest([0, 1]), compute_digest([0, 1], salts=(1, 3)), *other_digests}) == 6


def test_remove_ids_removes_id_and_score_from_every_list():
    ids = PackedStrings.from_list([b"a", b'b"', b"c", b'd"'])
    lists = np.array([[0, 1, 3]], "i4"), np.array([[3, 2, 1]], "f4"), np.array([[1, 2, -1]], "i4")
    (value,) = list_codec.append_id_lists(
        list_codec.encode_lists(ids, lists, "7", 5), "next", ids, np.array([[2, 1]], "i4")
    )
    filtered_value = list_codec.remove_ids(value, list_codec.encode_quoted_ids(ids, [1]))
    expected = {"items": ["a", 'd"'], "scores": [3, 1], "new": ["c"], "next": ["c"]}
    assert json.loads(filtered_value) == json.loads(value) | expected
    assert list_codec.find_values_containing([filtered_value], list_codec.encode_quoted_ids(ids, [3])) == [0]
