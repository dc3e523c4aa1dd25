"""Applies event type mappings, and rejects files in which dislikes could be misread as views."""

import json
import re
from collections.abc import Collection

import polars as pl

from warmstart.common.errors import BadEvent, UserError
from warmstart.offline.input.columns import TYPE_COLUMN
from warmstart.offline.input.layout import InputLayout
from warmstart.offline.input.table import EXCLUDED, MAX_EVENT_TYPES, Table, quote_value
from warmstart.schemas.event_type_mapping import (
    FLAG_VALUES,
    EventMeaning,
    get_field_hint,
    guess_type_meaning,
    is_dislike,
    resolve_event_meaning,
)
from warmstart.schemas.inputs import EventTypes, normalise_name

OWN_RATING_COLUMN = "@own rating"
FIXED_RATING_COLUMN = "@fixed rating"
_MAPPING_SCHEMA = {
    TYPE_COLUMN: pl.String,
    "op": pl.String,
    FIXED_RATING_COLUMN: pl.Float64,
    OWN_RATING_COLUMN: pl.Boolean,
    "@hide": pl.Boolean,
    "event_type": pl.String,
}
_MAX_UNDECLARED_SHARE = 0.01  # of a batch's rows; more are not stray values, and need a mapping
_SMALL_RATING_PATTERN = re.compile(r"-1(\.0)?|(10|\d)([.,][05])?")
_NO_RATING_SETTING = "rating = '' under [files.ratings]"
_NON_RATING_NAME_PATTERN = re.compile(
    "id$|position|rank|index|slot|page|line|step|day|week|month|hour|price|cost|tax|size|level"
)
_WITHDRAWAL_PATTERN = re.compile("(?i)refund|remov|cancel|return|delet|reject|^un(sub|fol|sav|wish)")
_NEGATIVE_NAME_PATTERN = re.compile("dis|down|skip|hate|not")


def apply_event_types(table: Table, events: EventTypes, declared_types: Collection[str] = ()) -> None:
    """Add the columns `op`, `event_type`, FIXED_RATING_COLUMN and OWN_RATING_COLUMN, and `hide` if it is configured.

    Rows whose event type is missing, unmapped or ignored are rejected.
    """
    mapped_types: list[tuple[str, EventMeaning]] = []
    if "" in events.types:
        table.set_columns(**{TYPE_COLUMN: pl.col(TYPE_COLUMN).fill_null("")})
    for name in table.frame[TYPE_COLUMN].drop_nulls().unique():
        try:
            mapped_types.append((name, resolve_event_meaning(events, name, declared_types)))
        except BadEvent:
            continue
    mapping_frame = pl.DataFrame([(name, *meaning) for name, meaning in mapped_types], _MAPPING_SCHEMA, orient="row")
    table.frame = table.frame.join(mapping_frame, TYPE_COLUMN, "left", maintain_order="left")
    table.reject_rows(pl.col(TYPE_COLUMN).is_null(), "there is no event type")
    table.reject_rows(pl.col(OWN_RATING_COLUMN).is_null(), "the event type is not in `types`", TYPE_COLUMN)
    table.reject_rows(pl.col("op") == "ignore", "`types` says to ignore them", TYPE_COLUMN, EXCLUDED)
    if events.hide is not None:
        table.set_columns(hide=pl.col("@hide").cast(pl.String))


def read_declared_types(table: Table, declared_types: Collection[str]) -> None:
    """Reject the rows whose `event_type` is not in `declared_types`, or raise UserError if there are many."""
    table.set_columns(event_type=pl.col("event_type").str.strip_chars().replace("", None))
    is_undeclared = ~pl.col("event_type").is_in(list(declared_types)).fill_null(True)
    if table.frame.select(is_undeclared.mean() > _MAX_UNDECLARED_SHARE).item():
        values = table.frame["event_type"].drop_nulls().unique(maintain_order=True).head(MAX_EVENT_TYPES).to_list()
        opt_out_setting = "event_type = '' under [files.ratings]"
        raise _build_event_types_error(
            table, table.source_columns["event_type"], values, None, opt_out_setting, declared_types
        )
    table.reject_rows(is_undeclared, "event_type is not in `event_types`", "event_type")


def check_unused_feedback_columns(table: Table, layout: InputLayout) -> None:
    """Raise UserError, with settings to paste, if an unused column may distinguish dislikes from likes."""
    unused_values = {
        name: values
        for name, values in table.unused_values.items()
        if values and name not in table.source_columns.values()
    }
    is_rated = table.has_column("rating")
    is_typed = table.has_column(TYPE_COLUMN)
    has_views = not is_rated or table.frame["rating"].has_nulls()
    rating_columns = [name for name in unused_values if get_field_hint(name) == "rating"]
    if is_rated and not is_typed:  # the ratings may be words, such as "like"
        words = table.frame["rating"].drop_nulls().head(1000).unique(maintain_order=True).to_list()
        if 0 < len(words) <= MAX_EVENT_TYPES and all(guess_type_meaning(word[:100]) for word in words):
            raise _build_event_types_error(table, table.source_columns["rating"], words, None, _NO_RATING_SETTING)
    if not is_typed and not table.has_column("event_type") and layout.events.type_field != "":
        for name, values in unused_values.items():
            if _is_event_type_column(name, values, has_views):
                rating_column = None if is_rated else next(iter(rating_columns), None)
                raise _build_event_types_error(table, name, values, rating_column, declared_types=layout.declared_types)
    if "rating" in layout.columns or (is_typed and "rating" not in layout.events.types.values()):
        return
    if not is_rated and not table.has_column("weight"):
        rating_columns += [
            name
            for name, values in unused_values.items()
            if _is_star_rating_column(name, values, is_only_unused_column=len(unused_values) == 1)
        ]
    if not rating_columns or (is_rated and (is_typed or not has_views)):
        return
    name = rating_columns[0]
    values = unused_values[rating_columns[0]]
    are_type_names = all(value.lower() in FLAG_VALUES for value in values) or not any(map(_is_number, values))
    opt_out_setting = (
        f"rating = {table.source_columns['rating']!r} under [files.ratings]" if is_rated else _NO_RATING_SETTING
    )
    if are_type_names and not is_typed and len(values) <= MAX_EVENT_TYPES:
        raise _build_event_types_error(table, name, values, None, opt_out_setting)
    raise UserError(
        f"{_describe_feedback_column(table, name, values)} A row without a rating would be a like. "
        f"If the column is not a rating, set {opt_out_setting}, or name it as `weight` if it is a count. "
        "Otherwise add this to warmstart.toml:\n\n"
        f"[files.ratings]\nrating = {_format_toml_value(name)}"
    )


def _is_event_type_column(name: str, values: Collection[str], has_views: bool) -> bool:
    hint = get_field_hint(name)
    guessed_meanings = set(map(guess_type_meaning, values))
    if len(values) > MAX_EVENT_TYPES:
        return hint == "type" and (has_views or normalise_name(name).endswith("type"))
    if has_views:
        return hint in ("type", "perhaps a type") or any(map(is_dislike, values)) or _names_withdrawals(name, values)
    # Every row has a rating, so the column matters only if it marks some rows as not being ratings.
    if hint == "type" and normalise_name(name).endswith("type"):
        return guessed_meanings != {"rating"}
    return hint in ("type", "perhaps a type") and bool(guessed_meanings - {"rating", None})


def _names_withdrawals(name: str, values: Collection[str]) -> bool:
    """Return whether `values` mix known event types with ones that undo something. An order's status is exempt."""
    return (
        not normalise_name(name).endswith("status")
        and any(map(guess_type_meaning, values))
        and any(_WITHDRAWAL_PATTERN.search(value) for value in values)
    )


def _build_event_types_error(
    table: Table,
    name: str,
    values: Collection[str],
    rating_column: str | None,
    opt_out_setting: str = "type_field = '' under [files]",
    declared_types: Collection[str] = (),
) -> UserError:
    """Return a UserError that suggests a `[files.types]` mapping for the `values` of column `name`."""
    are_flags = all(value.lower() in FLAG_VALUES for value in values)

    def format_mapping(value: str) -> str:
        guessed_meaning = value if value in declared_types else guess_type_meaning(value)
        if guessed_meaning == "delete" and "cart" in declared_types and "cart" in value.lower():
            guessed_meaning = "delete:cart"
        if are_flags:
            guessed_meaning = (
                5 if FLAG_VALUES[value.lower()] != bool(_NEGATIVE_NAME_PATTERN.search(normalise_name(name))) else 1
            )
        return f"{_format_toml_value(value)} = {_format_toml_value(guessed_meaning or 'ignore')}" + (
            "" if guessed_meaning else "  # what does this one mean?"
        )

    lines = ["[files]", f"type_field = {_format_toml_value(name)}", "", "[files.types]", *map(format_mapping, values)]
    if rating_column and "rating" in map(guess_type_meaning, values):
        lines += ["", "[files.ratings]", f"rating = {_format_toml_value(rating_column)}"]
    declared_text = 'one of `event_types`, "delete:TYPE" to withdraw one, ' if declared_types else ""
    return UserError(
        f"{_describe_feedback_column(table, name, values)} If it does not, set {opt_out_setting}. "
        f"Otherwise say what each value means: {declared_text}a rating "
        'as a number, "view", "rating" for the row\'s own, "delete" or "ignore". Check these lines, and add them to '
        "warmstart.toml:\n\n" + "\n".join(lines)
    )


def _describe_feedback_column(table: Table, name: str, values: Collection[str]) -> str:
    examples = ", ".join(map(quote_value, [*values][:10])) + (", ..." if len(values) > 10 else "")
    return (
        f"{table.file_name} has a column {quote_value(name)} that may tell likes from dislikes, "
        f"with the values {examples}."
    )


def _is_star_rating_column(name: str, values: Collection[str], is_only_unused_column: bool) -> bool:
    """Return whether `values` look like ratings, whatever the language of the column name.

    They do if they run from 1 to 5, or are small numbers in the only column besides user and item.
    """
    if not all(_SMALL_RATING_PATTERN.fullmatch(value) or value.lower() in FLAG_VALUES for value in values):
        return False
    numbers = {float(value.replace(",", ".")) for value in values if _is_number(value)}
    is_one_to_five = len(numbers) > 2 and min(numbers) > 0 and max(numbers) == 5
    return (
        len(values) > 1
        and (is_only_unused_column or is_one_to_five)
        and not _NON_RATING_NAME_PATTERN.search(normalise_name(name))
    )


def _is_number(value: str) -> bool:
    return bool(re.fullmatch(r"[-+]?\d*[.,]?\d+", value))


def _format_toml_value(value: object) -> str:
    """Format a string or number as TOML, which accepts JSON's syntax. Non-printable characters are escaped."""
    text = json.dumps(value, ensure_ascii=False)
    return "".join(character if character.isprintable() else f"\\U{ord(character):08x}" for character in text)
