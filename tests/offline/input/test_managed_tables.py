"""Directories of table formats whose Parquet files still hold deleted rows."""

import polars as pl
import pytest

from warmstart.common.errors import UserError
from warmstart.offline.input.inputs import read_inputs
from warmstart.schemas.settings import Settings


@pytest.mark.parametrize("input_path", ["", "data", "data/day=1/0.parquet"])
@pytest.mark.parametrize(
    ("format_name", "metadata_path"),
    [
        ("Delta", "_delta_log/00000000000000000000.json"),
        ("Hudi", ".hoodie/hoodie.properties"),
        ("Iceberg", "metadata/00001-5f2c.metadata.json"),
        ("Iceberg", "metadata/v1.metadata.json.gz"),
    ],
)
def test_managed_table_is_rejected_at_any_level(tmp_path, format_name, metadata_path, input_path):
    ratings = pl.DataFrame({"user_id": ["ana"], "item_id": ["b1"]})
    ratings.write_parquet(tmp_path / "data/day=1/0.parquet", mkdir=True)
    arguments = (Settings(), [], [tmp_path / input_path], lambda _: None)
    assert read_inputs(*arguments).ratings[0][0].row_count == 1
    (tmp_path / metadata_path).parent.mkdir()
    (tmp_path / metadata_path).touch()
    with pytest.raises(UserError, match=f"{format_name} table .* deleted"):
        read_inputs(*arguments)
