"""Terminal output that escapes control characters in user-supplied text."""

import unicodedata
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_BIDI_AND_SEPARATOR_CHARACTERS = "\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069\u2028\u2029"


def escape_unprintable(text: str) -> str:
    """Return `text` with control, surrogate and bidirectional characters replaced by backslash escapes."""
    unsafe_flags = (
        unicodedata.category(char) in ("Cc", "Cs") or char in _BIDI_AND_SEPARATOR_CHARACTERS for char in text
    )
    return "".join(ascii(char)[1:-1] if is_unsafe else char for char, is_unsafe in zip(text, unsafe_flags, strict=True))


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*(Text(escape_unprintable(str(cell))) for cell in row))
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 200
    console.print(Text(escape_unprintable(title), "bold"), table, "", sep="\n")
