"""Applies `max_skipped` to each export as a whole, however many files it is partitioned into."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import PurePath

from warmstart.offline.input.layout import InputLayout
from warmstart.offline.input.table import Table, merge_statistics


def check_skip_limits(
    parts: Iterable[tuple[Table, InputLayout]], diagnose: Callable[[Table], str] = lambda _: ""
) -> None:
    """Raise UserError if too many rows of an export were skipped. `diagnose` returns a part's likely cause.

    Files are parts of one export if they have the same settings, suffix and id columns.
    """
    tables_by_export = defaultdict(list)
    for table, layout in parts:
        id_columns = [table.source_columns.get(field) for field in ("user_id", "item_id")]
        export_key = repr((layout, PurePath(table.file_name).suffix, id_columns))
        tables_by_export[export_key, layout.files.max_skipped].append(table)
    for (_, max_skipped), tables in tables_by_export.items():
        export = merge_statistics(tables)
        lossy_tables = [table for table in tables if table.exceeds_skip_limit(max_skipped)]
        if export.exceeds_skip_limit(max_skipped):
            export.check_skip_limit(max_skipped, next(filter(None, map(diagnose, lossy_tables)), ""))
        for table in lossy_tables:
            table.add_note(f"{table.file_name} alone would pass max_skipped, but its export as a whole does not")
