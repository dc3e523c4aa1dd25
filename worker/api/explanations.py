"""Builds the sentence, suitable for end users, that explains why an item is in a list.

A signal says where a score came from, which is not a fact about two items. So each sentence has a condition that
holds only if its plain meaning does, and the sentence is that of the largest signal whose condition holds.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from warmstart.ranking.core.reasons import Reason
from warmstart.ranking.ranker import Ranker
from warmstart.ranking.related.pair_reasons import compute_subject_similarities
from warmstart.schemas.events import Item
from warmstart.schemas.times import DAY_MS

PINNED_TEXT = "Pinned"
_BOOST_TEXT = "Featured"
_TREND_TEXTS = {DAY_MS: "Trending today", 7 * DAY_MS: "Trending this week"}

_MAX_SOURCE_ITEMS = 5  # history items cited in one explanation
_MAX_LABEL_LENGTH = 80  # characters of a title, an author or a category
_MIN_SIGNAL_SHARE = 0.05  # of the sum of positive contributions; smaller signals are ignored
_MIN_LOG_ODDS = 0.5  # for audience predictions, which are rarely exactly 0
_MIN_SUBJECT_SIMILARITY = 0.2
_MIN_DOMINANT_BOOST = 2  # from here on, a boost contributes at least half of a score

_COOCCURRENCE_SIGNALS = ("liked_together", "liked_together_lately", "own_audience")
_SEQUENCE_SIGNALS = ("taken_next", "taken_next_lately")
_CONTENT_SIGNALS = ("content", "text_similarity", "embedding_similarity", "topic")
_VECTOR_SIGNALS = ("factors", "factor_direction", "word2vec", "transfer")
_HISTORY_SIGNALS = (*_COOCCURRENCE_SIGNALS, *_SEQUENCE_SIGNALS, *_CONTENT_SIGNALS, *_VECTOR_SIGNALS)
_FIXED_TEXTS = {
    "taken_before": "You have had this before",
    "intent": "You showed interest in this",
    "boost": _BOOST_TEXT,
}
_SUBJECT_SIGNALS = ("title", "description", "text_similarity")
_AUDIENCE_PREDICTION_SIGNALS = ("factors", "similar_items_coviewed", "coviewed_text_similarity")  # for new items


def select_source_rows(reason: Reason, liked_rows: Mapping[int, int]) -> list[int]:
    """Return the few of `liked_rows` that contributed most to `reason`, largest contribution first."""
    return [row for row, weight in reason.history.items() if weight > 0 and row in liked_rows][:_MAX_SOURCE_ITEMS]


def describe_popular_item(ranker: Ranker, row: int, boost: float = 1) -> str:
    """Return the sentence for an item that is ranked by its popularity times `boost`."""
    if boost >= _MIN_DOMINANT_BOOST:
        return _prepend_trend(ranker, row, _BOOST_TEXT)
    if period_ms := ranker.facts.get_trending_period_ms(row):
        return _TREND_TEXTS[period_ms]
    if ranker.facts.is_popular(row):
        return "Popular"
    return "New" if ranker.catalogue.is_new[row] else "From the catalogue"


def describe_for_user(
    ranker: Ranker, row: int, reason: Reason, liked_rows: Mapping[int, int], interests: Sequence[str]
) -> str:
    """Return the sentence for the item at `row` in a user's list.

    `liked_rows` maps the primary row of each like, oldest first, to the variant that the user liked.
    No other item is cited.
    """
    source_rows = [source for source in select_source_rows(reason, liked_rows) if source != row]
    has_history_signal = False
    for signal in _select_significant_signals(reason.signals):
        if signal == "popularity" or (signal == "trending" and ranker.facts.get_trending_period_ms(row)):
            break
        has_history_signal |= signal in _HISTORY_SIGNALS
        top_source = reason.top_sources.get(signal, row)
        signal_rows = [top_source, *source_rows] if top_source != row and top_source in liked_rows else source_rows
        if text := (
            _describe_history_link(ranker, row, signal, {source: liked_rows[source] for source in signal_rows})
            or _describe_direct_evidence(ranker, row, signal, liked_rows, interests)
        ):
            return _prepend_trend(ranker, row, text)
    # A small pool of new items is listed whole, so there a like may contribute without being the cause.
    if has_history_signal and source_rows and not ranker.catalogue.is_new[row]:
        title = _quote_title(ranker, liked_rows[source_rows[0]])
        return _prepend_trend(ranker, row, f"Based on your interest in {title}")
    return describe_popular_item(ranker, row)


def describe_related_item(ranker: Ranker, row: int, related_row: int, signals: Mapping[str, float]) -> str:
    """Return the sentence for the item at `related_row` in the related list of the item at `row`."""
    significant_signals = _select_significant_signals(signals)
    for signal in significant_signals:
        if text := _describe_item_pair(ranker, row, related_row, signal, signals[signal]):
            return text
    return "Suggested for this item" if significant_signals else describe_popular_item(ranker, related_row)


def describe_complement(ranker: Ranker, source_row: int) -> str:
    """Return the sentence for an item that several users had in one basket with the item at `source_row`."""
    return f"Bought together with {_quote_title(ranker, source_row)}"


def _describe_history_link(ranker: Ranker, row: int, signal: str, source_rows: Mapping[int, int]) -> str | None:
    """Return the sentence of `signal` for the first of `source_rows` of which it is true."""
    for source, variant_row in source_rows.items():
        title = _quote_title(ranker, variant_row)
        if signal in _COOCCURRENCE_SIGNALS and ranker.facts.is_liked_together(source, row):
            return f"People who liked {title} liked this"
        if signal in _SEQUENCE_SIGNALS and ranker.facts.is_taken_after(source, row):
            return f"People went on to this after {title}"
        if signal in _CONTENT_SIGNALS and _is_similar(ranker, source, row):
            return f"Similar to {title}"
        if signal == "creators" and (
            author := _find_shared_label(_get_item(ranker, row).authors, _get_item(ranker, source).authors)
        ):
            return f"By {author}, like {title}"
    for variant_row in source_rows.values() if signal in _CONTENT_SIGNALS else ():
        if category := _find_shared_label(_get_item(ranker, row).categories, _get_item(ranker, variant_row).categories):
            return f"In {category}, like {_quote_title(ranker, variant_row)}"
    return None


def _describe_direct_evidence(
    ranker: Ranker, row: int, signal: str, liked_rows: Mapping[int, int], interests: Sequence[str]
) -> str | None:
    """Return the sentence of a `signal` that cites no history item, if it has one that is true."""
    item = _get_item(ranker, row)
    if signal == "next_in_series":
        series_rows = (
            source for source in reversed([*liked_rows]) if _has_same_parent(item, _get_item(ranker, source))
        )
        latest_row = next(series_rows, None)
        is_next = latest_row is not None and ranker.content.series.successor[latest_row] == row
        return "Next in a series that you have started" if is_next else "From a series that you have started"
    # In `new`, own_audience includes interests.
    if signal in ("interests", "own_audience") and (
        interest := _find_shared_label(interests, item.categories + item.authors)
    ):
        return f"For your interest in {interest}"
    return "For your interests" if signal == "interests" else _FIXED_TEXTS.get(signal)


def _describe_item_pair(ranker: Ranker, row: int, related_row: int, signal: str, contribution: float) -> str | None:
    """Return the sentence of `signal` for a pair of items, if it has one that is true."""
    item = _get_item(ranker, row)
    related_item = _get_item(ranker, related_row)
    if signal in _COOCCURRENCE_SIGNALS and ranker.facts.is_liked_together(row, related_row):
        return "Liked by the same people"
    if signal in _SEQUENCE_SIGNALS and ranker.facts.is_taken_after(row, related_row):
        return "People go on to this afterwards"
    if signal in _SUBJECT_SIGNALS and _is_similar(ranker, row, related_row):
        return "On a similar subject"
    if signal == "embedding_similarity" and _is_similar(ranker, row, related_row):
        return "A similar item"
    if signal == "series":
        return "Next in the series" if ranker.content.series.successor[row] == related_row else "Later in the series"
    if signal == "parent" and _has_same_parent(item, related_item):
        return "From the same collection"
    if signal in _AUDIENCE_PREDICTION_SIGNALS and contribution >= _MIN_LOG_ODDS:
        return "Likely to suit the same people"
    if signal == "authors" and (author := _find_shared_label(related_item.authors, item.authors)):
        return f"Also by {author}"
    if signal == "categories" and (category := _find_shared_label(related_item.categories, item.categories)):
        return f"Also in {category}"
    return _BOOST_TEXT if signal == "boost" else None


def _is_similar(ranker: Ranker, row: int, other_row: int) -> bool:
    """Return whether two items have similar content, and a common category if both have categories."""
    categories = _get_item(ranker, row).categories
    other_categories = _get_item(ranker, other_row).categories
    if categories and other_categories and not _find_shared_label(categories, other_categories):
        return False
    [similarity] = compute_subject_similarities(ranker.content, row, np.array([other_row], np.int32))
    return bool(similarity >= _MIN_SUBJECT_SIMILARITY)


def _has_same_parent(item: Item, other_item: Item) -> bool:
    return bool(item.parent) and item.parent.casefold() == other_item.parent.casefold()


def _prepend_trend(ranker: Ranker, row: int, text: str) -> str:
    """Return `text` preceded by the trend of `row`, if it has one, since a trend multiplies every signal."""
    period_ms = ranker.facts.get_trending_period_ms(row)
    return f"{_TREND_TEXTS[period_ms]}, and {text[0].lower()}{text[1:]}" if period_ms else text


def _select_significant_signals(signals: Mapping[str, float]) -> list[str]:
    """Return the names of the `signals` above `_MIN_SIGNAL_SHARE` of the positive total, in their given order."""
    threshold = _MIN_SIGNAL_SHARE * sum(contribution for contribution in signals.values() if contribution > 0)
    return [signal for signal, contribution in signals.items() if contribution > threshold]


def _find_shared_label(labels: Sequence[str], other_labels: Sequence[str]) -> str | None:
    """Return the first of `labels` that is in `other_labels`, ignoring case, truncated for display."""
    folded = {other_label.casefold() for other_label in other_labels}
    return next((_truncate(label) for label in labels if label.casefold() in folded), None)


def _get_item(ranker: Ranker, row: int) -> Item:
    item = ranker.catalogue.get_item(row)
    assert item
    return item


def _quote_title(ranker: Ranker, row: int) -> str:
    item = _get_item(ranker, row)
    return f"“{_truncate(item.title or item.item_id)}”"


def _truncate(text: str) -> str:
    return text if len(text) <= _MAX_LABEL_LENGTH else f"{text[:_MAX_LABEL_LENGTH].rstrip()}…"
