"""A disk-backed buffer that returns rows grouped by user.

Polars' streaming sort is not used, because by default its memory grows with the input: in Polars 2.2 it peaked at
770 MB for 10 million ratings, against 150 MB for this module.
"""

from collections.abc import Iterator
from pathlib import Path

import polars as pl

from warmstart.common.errors import UserError

MAX_BUFFERED_ROWS = 500_000  # rows held in memory while writing or reading
_PARTITION_COUNT = 64  # users are hash-partitioned, and each partition is read separately


class Spool:
    """Buffers rows, and spills them to Parquet files in `directory` when MAX_BUFFERED_ROWS is reached."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._buffered_frames: list[pl.DataFrame] = []
        self._partition_paths: list[list[Path]] = [[] for _ in range(_PARTITION_COUNT)]

    def add_rows(self, rows: pl.DataFrame) -> None:
        self._buffered_frames.append(rows)
        if sum(frame.height for frame in self._buffered_frames) >= MAX_BUFFERED_ROWS:
            self._flush_buffer()

    def __iter__(self) -> Iterator[pl.DataFrame]:
        """Yield frames sorted by `user_id`.

        A user's rows are in one frame, or in a few if their partition exceeds MAX_BUFFERED_ROWS.
        """
        if any(self._partition_paths):
            self._flush_buffer()
        if self._buffered_frames:
            yield pl.concat(self._buffered_frames).sort("user_id")
        for paths in self._partition_paths:
            frames: list[pl.DataFrame] = []
            for path in paths:
                frames.append(pl.read_parquet(path, glob=False))
                if path == paths[-1] or sum(frame.height for frame in frames) >= MAX_BUFFERED_ROWS:
                    yield pl.concat(frames).sort("user_id")
                    frames = []

    def _flush_buffer(self) -> None:
        if not self._buffered_frames:
            return
        rows = pl.concat(self._buffered_frames).with_columns(partition=pl.col("user_id").hash() % _PARTITION_COUNT)
        self._buffered_frames = []
        for (partition,), partition_rows in rows.partition_by("partition", include_key=False, as_dict=True).items():
            paths = self._partition_paths[partition]
            paths.append(self._directory / f"{partition}-{len(paths)}.parquet")
            try:
                partition_rows.write_parquet(paths[-1], compression="lz4", statistics=False)
            except (OSError, pl.exceptions.PolarsError) as error:
                raise UserError(
                    f"Cannot write to {self._directory} ({error}). Set TMPDIR to a directory with enough free space."
                ) from None
