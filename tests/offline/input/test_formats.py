import gzip
import io
import json
import uuid
from datetime import UTC, date, datetime

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.input_files import get_rating_rows, join_notes, read_inputs
from warmstart.common.errors import UserError
from warmstart.offline.input import formats, records
from warmstart.offline.input.dataset_reader import read_dataset
from warmstart.schemas.events import Item
from warmstart.schemas.settings import Settings

HEADER = "user_id,item_id,rating,timestamp\n"
CLEAN_CSV = HEADER + "ana,b1,4.5,1700000000\nana,b2,2,1700000060\nbo,007,5,1700000120\n"
EXPECTED_ROWS = [(0, "b1", 4.5, 1_700_000_000), (0, "b2", 2, 1_700_000_060), (1, "007", 5, 1_700_000_120)]
RECORDS = [
    {"user_id": ("ana", "bo")[user], "item_id": item, "rating": rating, "timestamp": time}
    for user, item, rating, time in EXPECTED_ROWS
]
JSON_LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)


def encode_parquet(frame):
    frame.write_parquet(buffer := io.BytesIO())
    return buffer.getvalue()


FILE_VARIANTS = {
    "clean": CLEAN_CSV,
    "gzipped": gzip.compress(CLEAN_CSV.encode()),
    "byte-order mark": "\ufeff" + CLEAN_CSV,
    "CRLF": CLEAN_CSV.replace("\n", "\r\n"),
    "CR": CLEAN_CSV.replace("\n", "\r"),
    "no last line end": CLEAN_CSV.strip(),
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "semicolons and decimal commas": CLEAN_CSV.replace(",", ";").replace("4.5", "4,5"),
    "a quoted decimal comma": CLEAN_CSV.replace("4.5", '"4,5"'),
    "spaces": CLEAN_CSV.replace(",", " , "),
    "quotes after spaces": "".join('"' + line.replace(",", '", "') + '"\n' for line in CLEAN_CSV.splitlines()),
    "spaces alone": CLEAN_CSV.replace(",", "  "),
    "double colons": CLEAN_CSV.replace(",", "::"),
    "typed names": CLEAN_CSV.replace(HEADER, "user_id:token,item_id:token,rating:float,timestamp:float\n"),
    "microseconds": CLEAN_CSV.replace("0\n", "0000000\n"),
    "blank rows": CLEAN_CSV.replace("\n", "\n\n,,,\n  \n"),
    "a title": "Ratings, by user\nExported 2024-01-01\n\n" + CLEAN_CSV,
    "a line for Excel": "sep=;\n" + CLEAN_CSV.replace(",", ";"),
    "a last empty column": CLEAN_CSV.replace("\n", ",\n"),
    "header case and spaces": CLEAN_CSV.replace(HEADER, "User ID , ITEM-ID,Rating,Time Stamp\n"),
    "usual names": CLEAN_CSV.replace(HEADER, "userId,business_id,stars,date\n"),
    "twice, end to end": CLEAN_CSV + CLEAN_CSV,
    "in reverse": HEADER + "\n".join(CLEAN_CSV.splitlines()[:0:-1]),
    "several files": {"a.csv": "\n".join(CLEAN_CSV.splitlines()[:2]), "b.jsonl": JSON_LINES.split("\n", 1)[1]},
    "JSON Lines": JSON_LINES + "\n",
    "a JSON array": json.dumps(RECORDS, indent=1),
    "Parquet": encode_parquet(pl.DataFrame(RECORDS)),
    "gzipped Parquet": gzip.compress(encode_parquet(pl.DataFrame(RECORDS))),
    "Parquet with zoned times": encode_parquet(
        pl.DataFrame(RECORDS).with_columns(
            pl.from_epoch("timestamp").dt.replace_time_zone("UTC").dt.convert_time_zone("Asia/Kolkata")
        )
    ),
}


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_file_variant_gives_same_rows_as_clean_csv(tmp_path, variant):
    dataset = read_inputs(tmp_path, ratings=FILE_VARIANTS[variant])
    assert get_rating_rows(dataset) == EXPECTED_ROWS
    assert "skipped" not in join_notes(dataset)


def test_ids_remain_strings(tmp_path):
    ids = ["007", "12345678901234567890", "1e5", "7", "NA", "null"]
    dataset = read_inputs(
        tmp_path, items="id\n" + "\n".join(ids), ratings="user,item\n" + "".join(f"{name},{name}\n" for name in ids)
    )
    assert [row[:2] for row in get_rating_rows(dataset)] == list(enumerate(ids))


def test_json_number_id_is_converted_to_string(tmp_path):
    lines = (
        '{"item_id": 42}\n{"item_id": "42"}\n{"item_id": "042"}\n{"item_id": 123456789012345678901}\n{"item_id": " a"}'
    )
    assert [item.item_id for item in read_inputs(tmp_path, items=lines).items] == [
        " a",
        "042",
        "123456789012345678901",
        "42",
    ]


def test_parquet_keeps_lists_dates_flags_and_nested_fields(tmp_path):
    frame = pl.DataFrame(
        {
            "id": [7.0],
            "genres": [["Arts, Crafts", "A|B"]],
            "released": [date(1995, 11, 16)],
            "available": [False],
            "text": [{"heading": "Knots"}],
            "timestamp": [datetime(2020, 1, 1, tzinfo=UTC)],
        }
    )
    (item,) = read_inputs(tmp_path, "files.items.title = 'text.heading'", items=encode_parquet(frame)).items
    assert item == Item(
        "7", "items", "Knots", categories=("Arts, Crafts", "A|B"), published_at="1995-11-16T00:00:00Z", available=False
    )


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize(("column", "format_id"), [("id", str), ("nested.id", str), ("raw", lambda value: value.hex)])
def test_parquet_uuid_column_is_dashed_and_plain_binary_is_hex(tmp_path, compress, column, format_id):
    raw_ids = pa.array([uuid.UUID(int=value).bytes for value in (1, 2**127 + 5)], pa.binary(16))
    ids = raw_ids.cast(pa.uuid())
    table = pa.table({"id": ids, "nested": pa.StructArray.from_arrays([ids], ["id"]), "raw": raw_ids})
    pq.write_table(table, tmp_path / "source.parquet")
    content = compress((tmp_path / "source.parquet").read_bytes())
    dataset = read_inputs(tmp_path, f"files.items.item_id = '{column}'", items=content)
    assert [item.item_id for item in dataset.items] == [format_id(uuid.UUID(int=value)) for value in (1, 2**127 + 5)]


def test_quoted_cells_allow_special_characters_and_stray_quote_is_literal(tmp_path):
    dataset = read_inputs(tmp_path, items='id,title\na,"One, ""two""\nthree"\nb,12" single\n,No id\nc,7" single\n')
    assert [item.title for item in dataset.items] == ['One, "two"\nthree', '12" single', '7" single']
    assert "skipped 1 row: item_id is missing (line 5)" in join_notes(dataset)


def test_quoting_can_be_disabled(tmp_path):
    items = 'id,title\na,"Weird" Al\nb,Plain\n'
    assert "set quote = ''" in join_notes(read_inputs(tmp_path, items=items))
    assert read_inputs(tmp_path, "files.quote = ''", items=items).items[0].title == '"Weird" Al'


def test_stray_quote_in_tsv_does_not_consume_following_rows(tmp_path):
    titles = ['"Weird" Al', '"Open', "Plain", 'Twelve"', '"Never closed', "Last"]
    items = "id\ttitle\n" + "".join(f"{index}\t{title}\n" for index, title in enumerate(titles)) + "\tNo id\n"
    dataset = read_inputs(tmp_path, items=items)
    assert [item.title for item in dataset.items] == titles
    assert "item_id is missing (line 8)" in join_notes(dataset)


@pytest.mark.parametrize("late_user_cell", ["bo", '"bo"'])
def test_line_numbers_are_correct_across_chunks(tmp_path, monkeypatch, late_user_cell):
    monkeypatch.setattr(formats, "_CHUNK_CHARACTERS", 100)
    ratings = (
        "user,item,rating\n"
        + "".join(f"u{index},b1,5\n" for index in range(200))
        + f"{late_user_cell},b1,5\ncy,b1,five\n"
    )
    dataset = read_inputs(tmp_path, ratings=ratings)
    assert len(get_rating_rows(dataset)) == 201
    assert "(line 203 'five')" in join_notes(dataset)


def test_invalid_rows_are_counted_and_reported(tmp_path):
    invalid_rows = "cy,b1,4,5,1700000000\n(3 rows)\ncy,b9,4,\ncy,b1,inf,\n,b1,4,\n,b2,4,\n1.23457E+11,b1,4,\n"
    dataset = read_inputs(tmp_path, "files.max_skipped = 0.8", ratings=CLEAN_CSV + invalid_rows)
    assert get_rating_rows(dataset) == EXPECTED_ROWS
    for expected in (
        "separator (line 5 '1700000000')",
        "the line has no separator (line 6 '(3 rows)')",
        "item_id is not among the items (line 7 'b9')",
        "rating is not a usable number (line 8 'inf')",
        "skipped 2 rows: user_id is missing (line 9, line 10)",
        "a spreadsheet has rounded; export ids as text (line 11 '1.23457E+11')",
    ):
        assert expected in join_notes(dataset)


def test_only_malformed_json_lines_are_skipped(tmp_path):
    dataset = read_inputs(
        tmp_path, ratings={"r.jsonl": '{"user_id": "\x1b[2J\n[1]\n' + "[" * 100_000 + "\n" + JSON_LINES}
    )
    assert get_rating_rows(dataset) == EXPECTED_ROWS
    assert "skipped 2 rows: not JSON" in join_notes(dataset)
    assert "not a JSON object (line 2 '[1]')" in join_notes(dataset)
    assert "\x1b" not in join_notes(dataset)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (CLEAN_CSV.replace("bo", "Zoë").encode("cp1252"), "line 4 or soon after, is not UTF-8"),
        (CLEAN_CSV.encode("utf-16"), "name its encoding"),
        (gzip.compress(CLEAN_CSV.encode(), mtime=0)[:-12], "incomplete gzip"),
        (b"PK\x03\x04rest", "spreadsheet"),
        (b"PAR1 and no more", "cannot be read as Parquet"),
        ("[1, 2", "starts as a JSON array"),
        (CLEAN_CSV.replace("ana,b2", '"ana,b2'), "line 3: a quote is not closed"),
        ("ana,b1,5\nbo,b2,4\n", "header = ['user_id', 'item_id', 'rating']"),
        ("who,item\nana,b1\n", "no column for user_id; its columns are 'who', 'item'"),
        ("user,item,item\nana,b1,b2\n", "line 1: two columns are called 'item'"),
        ("user,movieId,bookId\nana,b1,b2\n", "both 'movieId' and 'bookId' could be item_id"),
        ("user,item\nana,1\nbo,2\n", "no usable row: skipped 2 rows: item_id is not among the items"),
        ("{oops\n", "no usable row"),
    ],
)
def test_unusable_file_error_names_file_and_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=r"ratings\.txt") as error:
        read_inputs(tmp_path, ratings=content)
    assert message in str(error.value)


def test_missing_file_or_directory_input_raises_user_error(tmp_path):
    with pytest.raises(UserError, match=r"Cannot read .*missing"):
        read_dataset(Settings(), items=[str(tmp_path / "missing")])
    with pytest.raises(UserError, match="is a directory"):
        read_dataset(Settings(), items=[str(tmp_path)])


def test_encoding_and_header_are_configurable(tmp_path):
    toml = "files.encoding = 'utf-16'\n[[files.groups]]\nmatch = 'u.data'\nheader = ['user', 'item', 'rating', 'time']"
    ratings = {"u.data": CLEAN_CSV.removeprefix(HEADER).replace(",", "\t").encode("utf-16")}
    assert (
        get_rating_rows(read_inputs(tmp_path, toml, items="id\nb1\nb2\n007".encode("utf-16"), ratings=ratings))
        == EXPECTED_ROWS
    )


def test_header_only_file_gives_no_ratings(tmp_path):
    assert (
        get_rating_rows(read_inputs(tmp_path, ratings={"a.csv": HEADER, "b.json": "[]", "c.csv": '"user","item"'}))
        == []
    )


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("'id', 'title', '...'", None),
        ("'id', 'title', '', '', ''", None),
        ("'id', 'title'", "has 5 cells.*has 2 names"),
    ],
)
def test_configured_header_must_cover_every_cell(tmp_path, header, expected):
    toml = f"[[files.groups]]\nmatch = '*'\nheader = [{header}]"
    items = "1|Paper Moons|x|0|1\n2|Tide, The|y|1|0\n"
    if expected:
        with pytest.raises(UserError, match=expected):
            read_inputs(tmp_path, toml, items=items)
    else:
        assert [item.title for item in read_inputs(tmp_path, toml, items=items).items] == ["Paper Moons", "Tide, The"]


def test_pandas_float_ids_are_read_as_integers(tmp_path):
    def count_users(*user_ids):
        ratings = "user,item\n" + "".join(f"{user_id},1.0\n" for user_id in user_ids)
        dataset = read_inputs(tmp_path, items="id\n1\n", ratings={"a.csv": ratings, "b.csv": "user,item\n501,1\n"})
        return len(set(dataset.events.users.tolist()))

    assert count_users("501.0", "502.0", "nan") == 2
    assert count_users("501.0", "502.5") == 3


@pytest.mark.parametrize("suffix", ["snappy.parquet", "csv"])
def test_spark_output_directory_is_one_input(tmp_path, suffix):
    (directory := tmp_path / "out").mkdir()
    (directory / "_SUCCESS").touch()
    for index, record in enumerate(RECORDS):
        if suffix == "csv":
            pl.DataFrame([record]).write_csv(directory / f"part-{index}.csv")
        else:
            (part := directory / f"user_id={record['user_id']}").mkdir(exist_ok=True)
            pl.DataFrame([record]).drop("user_id").cast({"rating": pl.Float64}).write_parquet(
                part / f"p{index}.{suffix}"
            )
    assert get_rating_rows(read_dataset(Settings(), ratings=[directory])) == EXPECTED_ROWS


def add_time_zone(frame):
    return frame.assign(timestamp=pd.to_datetime(frame.timestamp, unit="s", utc=True).dt.tz_convert("Asia/Kolkata"))


FRAME_VARIANTS = {
    "Polars": pl.DataFrame(RECORDS),
    "lazy": pl.LazyFrame(RECORDS),
    "pandas": pd.DataFrame(RECORDS),
    "indexed and categorical": pd.DataFrame(RECORDS).astype({"item_id": "category"}).set_index("user_id"),
    "nullable and zoned": add_time_zone(pd.DataFrame(RECORDS).convert_dtypes()),
}


@pytest.mark.parametrize("variant", FRAME_VARIANTS)
def test_data_frame_gives_same_rows_as_file(variant):
    items = pd.DataFrame({"id": ["b1", "b2", "007"], "genres": [["a", "b"], None, []], "year": [1995, None, "n/a"]})
    dataset = read_dataset(Settings(), items=[items], ratings=[FRAME_VARIANTS[variant]])
    assert get_rating_rows(dataset) == EXPECTED_ROWS
    assert dataset.items[1] == Item("b1", "items", categories=("a", "b"), published_at="1995-01-01T00:00:00Z")


def test_inferences_from_first_batch_apply_to_later_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "_CHUNK_CHARACTERS", 100)
    monkeypatch.setattr(records, "BATCH_ROWS", 10)
    ratings = "user,item,date\n" + "".join(
        f"{index}.0,b1,{'13' if index < 5 else '01'}/02/2001\n" for index in range(200)
    )
    dataset = read_inputs(tmp_path, ratings={"a.csv": ratings, "b.csv": "user,item,date\n199,b1,2001-02-01\n"})
    assert sorted(row[3] for row in get_rating_rows(dataset)) == [980_985_600] * 195 + [982_022_400] * 5
