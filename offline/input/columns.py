"""Maps fields to columns: by the configured name, or else by a conventional name with valid values."""

from collections.abc import Callable, Collection, Sequence

from warmstart.common.errors import UserError
from warmstart.offline.input.layout import InputLayout
from warmstart.offline.input.table import quote_value
from warmstart.schemas.events import LINK_OPS
from warmstart.schemas.inputs import FIELDS, LIST_FIELDS, list_mapped_names, normalise_name
from warmstart.schemas.order_lines import LINE_FIELD_NAMES

_ITEM_NOUNS = "item movie film business product book article lecture video track song game course recipe venue content"
_ITEM_ID_ALIASES = " ".join(f"{noun}id" for noun in _ITEM_NOUNS.split())
_PRODUCT_CODE_ALIASES = "stockcode productcode itemcode lineitemsku productsku parentasin"
_TITLE_ALIASES = "itemname productname movietitle booktitle itemtitle producttitle lineitemname trackname"

# Conventional column names for each field, in tiers of descending priority. The field's own name is the first
# tier, unless it is listed.
_ALIASES = {
    "items": {
        "item_id": [
            _ITEM_ID_ALIASES,
            "item iid sku asin",
            "id",
            "isbn",
            _PRODUCT_CODE_ALIASES,
            "handle urlhandle",
            "artistid",
        ],
        "title": ["name", _TITLE_ALIASES, "headline", "artistname"],
        "description": ["overview", "summary", "abstract", "synopsis", "plot", "bodyhtml", "productdescription"],
        "authors": [
            "author bookauthor creator creators artist artists speaker speakers director directors",
            "brand vendor manufacturer",
        ],
        "categories": ["category genre genres tags topics", "productcategory categoryl1 categoryl2 categoryl3 class"],
        "parent": ["parentid"],
        "group_id": ["itemgroupid"],
        "expires_at": ["expirationdate expirydate"],
        "language": ["lang", "languagecode", "originallanguage"],
        "published_at": [
            "published publishedon publishdate publisheddate publicationdate pubdate",
            "releasedate releasedat released",
            "year releaseyear publicationyear yearofpublication",
            "creationtimestamp",
        ],
        "available": ["isavailable isopen availability instock published ispublished active isactive status"],
    },
    "ratings": {
        "user_id": ["user uid customerid memberid visitorid reviewerid", "customer username steamid", "email"],
        "item_id": [
            _ITEM_ID_ALIASES,
            "item iid sku asin isbn",
            "movie book product",
            _PRODUCT_CODE_ALIASES,
            "artistid",
            "artist",
        ],
        "rating": ["stars starrating userrating bookrating", "overall", "score grade", "vote", "eventvalue"],
        "timestamp": [
            "ts ratedat eventtime unixreviewtime",
            "datetime",
            "date",
            "time",
            "createdat",
            "invoicedate orderdate orderedat purchasedate purchasedat transactiondate eventdate eventtimestamp",
        ],
        "order_id": ["ordernumber invoiceno invoiceid invoice transactionid basketid"],
        "value": ["revenue"],
        # If there is a quantity column, an order's `weight` is a mass in kilograms.
        "weight": [
            "quantity qty lineitemquantity",
            "weight",
            "plays playcount listens listencount playtime playhours",
            "count",
            "viewcount clickcount purchasecount watchtime minutes hours",
        ],
    },
    "pairs": {
        "item_a": ["item1 item1id lecture1id"],
        "item_b": ["item2 item2id lecture2id"],
        "count": ["frequency coviews"],
    },
    "hierarchy": {},
}
REQUIRED_FIELDS = {
    "items": ("item_id",),
    "ratings": ("user_id", "item_id"),
    "pairs": FIELDS["pairs"],
    "hierarchy": FIELDS["hierarchy"],
}
MULTI_COLUMN_FIELDS = (*LIST_FIELDS, "available")
TYPE_COLUMN = "@type"  # pseudo-field for `type_field`, as "@attribute price" is for an attribute
ATTRIBUTE_PREFIX = "@attribute "

ColumnValidator = Callable[[str, str], bool | None]  # (field, column) -> valid; None if the column is empty


def get_alias_tiers(kind: str, field: str) -> list[set[str]]:
    """Return the normalised column names for `field`, as sets in descending priority."""
    tiers = [set(tier.split()) for tier in _ALIASES[kind].get(field, [])]
    return tiers if any(normalise_name(field) in tier for tier in tiers) else [{normalise_name(field)}, *tiers]


class ColumnSpec:
    """The fields of one kind of file, and the column names that each may have.

    `is_extra_column` selects additional columns to read.
    """

    def __init__(self, layout: InputLayout, is_extra_column: Callable[[str], bool] = lambda _: False) -> None:
        self.kind = layout.kind
        self.is_extra_column = is_extra_column
        events = layout.events
        self._meanings = set(events.types.values())
        self._configured_columns = {
            field: list_mapped_names(configured) for field, configured in layout.columns.items()
        }
        if events.type_field:
            self._configured_columns |= {TYPE_COLUMN: [events.type_field], "op": [], "event_type": []}
        if self.kind == "ratings" and not layout.declared_types:  # the columns are then checked as possible dislikes
            self._configured_columns = {"event_type": [], "value": []} | self._configured_columns
        if self.kind == "ratings":  # a price is usually an attribute of the item
            self._configured_columns.setdefault("price", [])
        reserved_names = {
            normalise_name(name) for configured in self._configured_columns.values() for name in configured
        }
        self._configured_columns |= {
            ATTRIBUTE_PREFIX + name: [column.path] for name, column in events.get_attribute_columns().items()
        }
        self.configured_names = [name for configured in self._configured_columns.values() for name in configured]
        self._alias_tiers = {
            field: [tier - reserved_names for tier in get_alias_tiers(self.kind, field)]
            for field in FIELDS[self.kind]
            if field not in self._configured_columns
        }
        self._known_names = set(map(normalise_name, self.configured_names)).union(
            *(tier for tiers in self._alias_tiers.values() for tier in tiers)
        )

    def matches_column(self, column: str) -> bool:
        """Return whether `column` may hold a field or is an extra column, and so must be read."""
        return (
            normalise_name(column) in self._known_names or column in FIELDS[self.kind] or self.is_extra_column(column)
        )

    def count_known_names(self, cells: Sequence[str]) -> int:
        """Return how many distinct `cells` are known column names."""
        return len({normalise_name(cell) for cell in cells} & self._known_names)

    def get_missing_columns(self, columns: Sequence[str]) -> list[str]:
        """Return the configured column names that are not in `columns`."""
        return [name for name in self.configured_names if normalise_name(name) not in map(normalise_name, columns)]

    def map_fields_to_columns(
        self, columns: Sequence[str], file_name: str, is_valid_column: ColumnValidator
    ) -> dict[str, list[str]]:
        """Return the columns of each field that has any. Raises UserError for a missing or ambiguous field."""
        settings_section = f"[files.{self.kind}] in the settings"
        column_listing = ", ".join(map(quote_value, columns[:30])) or "none"
        field_columns = {}
        optional_fields = self._find_optional_fields(columns, is_valid_column)
        for field in dict.fromkeys([*FIELDS[self.kind], *self._configured_columns]):
            matches = self._find_columns(field, columns, is_valid_column)
            if field in optional_fields and not matches:
                continue
            if field == TYPE_COLUMN and not matches and "rating" in field_columns:
                continue  # a ratings file without types, read alongside files that have them
            if missing := [
                name
                for name in self._configured_columns.get(field, ())
                if normalise_name(name) not in map(normalise_name, matches)
            ]:
                raise UserError(
                    f"{file_name} has no column {missing[0]!r}, which the settings name for {get_display_name(field)}. "
                    f"Its columns are {column_listing}. Settings for some of the files go under [[files.groups]]."
                )
            if len(matches) > 1 and field not in MULTI_COLUMN_FIELDS:
                raise UserError(
                    f"{file_name}: both {quote_value(matches[0])} and {quote_value(matches[1])} could be "
                    f"{get_display_name(field)}. Rename one, or choose with {field} = {quote_value(matches[0])} "
                    f"under {settings_section}."
                )
            if matches:
                field_columns[field] = matches
            elif field in REQUIRED_FIELDS[self.kind]:
                raise UserError(
                    f"{file_name} has no column for {field}; its columns are {column_listing}. Name the column with "
                    f"{field} = 'NAME' under {settings_section}, or, if the file has no header, give one "
                    "with `header` under [[files.groups]]."
                )
        return field_columns

    def _find_optional_fields(self, columns: Sequence[str], is_valid_column: ColumnValidator) -> Collection[str]:
        """Return the fields that may lack a column in this file, even if they are required or configured."""
        if self.kind != "ratings":
            return ()
        if self._find_columns("items", columns, is_valid_column):
            return LINE_FIELD_NAMES
        has_user_ops = "op" in columns or (
            "interests" in columns and not self._find_columns("rating", columns, is_valid_column)
        )
        has_user_ops |= not self._meanings.isdisjoint(("profile", "forget", *LINK_OPS))
        return ("items", "item_id") if has_user_ops else ("items",)

    def _find_columns(self, field: str, columns: Sequence[str], is_valid_column: ColumnValidator) -> list[str]:
        """Return the configured columns of `field`, or else the valid ones of its first alias tier with any.

        If no column is valid, falls back to the first empty column that has one of the aliases.
        """
        if field in self._configured_columns:
            return [
                column
                for name in self._configured_columns[field]
                for column in (
                    [name]
                    if name in columns
                    else [candidate for candidate in columns if normalise_name(candidate) == normalise_name(name)]
                )
            ]
        if field in ("from", "interests", "attributes") and not self._has_native_schema(columns):
            return []
        empty_columns: list[str] = []
        for tier in self._alias_tiers[field]:
            validity = {column: is_valid_column(field, column) for column in columns if normalise_name(column) in tier}
            if valid_columns := [column for column, is_valid in validity.items() if is_valid]:
                return valid_columns
            empty_columns = empty_columns or [column for column, is_valid in validity.items() if is_valid is None][:1]
        return empty_columns

    def _has_native_schema(self, columns: Sequence[str]) -> bool:
        """Return whether `columns` follow Warmstart's event schema.

        In other files, names such as `attributes` (in Yelp's) have a different meaning.
        """
        if self.kind == "items":
            return "item_id" in columns
        return "op" in columns or "interests" in columns or TYPE_COLUMN in self._configured_columns


def get_display_name(field: str) -> str:
    """Return the name of `field` for use in messages."""
    return "type_field" if field == TYPE_COLUMN else field.removeprefix("@")
