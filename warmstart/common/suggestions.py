"""Spelling suggestions for error messages."""

import difflib
from collections.abc import Iterable


def format_suggestion(name: str, candidates: Iterable[str]) -> str:
    """Return " Did you mean X?" for the candidate closest to `name`, ignoring case, or "" if there are none."""
    candidates_by_folded = {candidate.casefold(): candidate for candidate in candidates}
    folded = name.casefold()
    matches = (
        [folded]
        if folded in candidates_by_folded
        else difflib.get_close_matches(folded, candidates_by_folded, n=1, cutoff=0)
    )
    return f" Did you mean {candidates_by_folded[matches[0]]}?" if matches else ""
