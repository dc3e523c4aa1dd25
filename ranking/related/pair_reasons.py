"""Explains why one item is in another's list, as the components of the pair's score."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from warmstart.ranking.cold_items.content_snapshot import ContentSnapshot
from warmstart.ranking.cold_items.retrievers import ItemRetriever
from warmstart.ranking.core.sparse_rows import SparseRows
from warmstart.ranking.features.matching import Matcher, score_all_pairs
from warmstart.ranking.features.pair_features import compute_jaccard, compute_overlap
from warmstart.ranking.features.terms import FIELDS, PARENT
from warmstart.ranking.related.behaviour import MIN_QUALITY, get_behaviour_signals
from warmstart.ranking.related.related_ranker import CONTENT_WEIGHT, SERIES_DEPTH, SERIES_WEIGHT

if TYPE_CHECKING:
    from warmstart.ranking.ranker import Ranker

_NON_SUBJECT_FIELDS = ("type", "language", "parent", "authors")


def explain_item_pairs(
    ranker: "Ranker", row: int, target_rows: Sequence[int] | np.ndarray, field: str | None = None
) -> list[dict[str, float]]:
    """Return the score contributions of each of `target_rows`, largest first; empty for a padding item.

    `field` names the list of `row`: "items", "new" or "next". If None, new items are explained as in `new`.
    """
    content = ranker.content
    target_rows = np.asarray(target_rows, np.int32)
    is_new = content.catalogue.is_new[target_rows] if field is None else np.full(len(target_rows), field == "new")
    reasons: list[dict[str, float]] = [{} for _ in target_rows]
    for group, explain in (
        (np.flatnonzero(is_new), _explain_new),
        (np.flatnonzero(~is_new), _explain_next if field == "next" else _explain_related),
    ):
        if len(group):
            contributions = explain(ranker, row, target_rows[group])
            for group_index, index in enumerate(group):
                nonzero = [
                    (name, float(values[group_index])) for name, values in contributions.items() if values[group_index]
                ]
                reasons[index] = dict(sorted(nonzero, key=lambda contribution: -contribution[1]))
    return reasons


def compute_subject_similarities(content: ContentSnapshot, row: int, other_rows: np.ndarray) -> np.ndarray:
    """Return the content similarity of `row` to each of `other_rows`, without the fields that name no subject."""
    contributions = _explain_by_field(content, content.content_model.similarity, row, other_rows)
    return np.sum([values for name, values in contributions.items() if name not in _NON_SUBJECT_FIELDS], axis=0)


def _explain_new(ranker: "Ranker", row: int, target_rows: np.ndarray) -> dict[str, np.ndarray]:
    content = ranker.content
    matcher = content.content_model.cold_item_matcher
    store = content.store
    if not isinstance(matcher, ItemRetriever):
        return _explain_by_field(content, matcher, row, target_rows)
    query = store.select(np.array([row]))
    targets = store.select(target_rows)
    contributions = {
        name: matcher.weights[name] * values[0] for name, values in matcher.compute_signals(query, targets).items()
    }
    if reranker := content.content_model.reranker:
        retrieval_scores = score_all_pairs(matcher.encode_query(query), matcher.encode_item(targets))[0]
        for name, values in reranker.explain_corrections(
            store, np.full(len(target_rows), row), target_rows, retrieval_scores
        ):
            contributions[name] = contributions.get(name, 0) + values
    return contributions


def _explain_related(ranker: "Ranker", row: int, target_rows: np.ndarray) -> dict[str, np.ndarray]:
    content = ranker.content
    behaviour = get_behaviour_signals(ranker)
    rows = np.array([row], np.int32)
    similarities = _explain_by_field(content, content.content_model.similarity, row, target_rows)
    has_content_score = content.is_pooled[target_rows] | np.isin(target_rows, content.get_similar_items(rows).keys)
    has_content_score &= sum(similarities.values()) > 0
    contributions = {name: CONTENT_WEIGHT * values * has_content_score for name, values in similarities.items()}
    trained, [divisor], live = behaviour.get_cooccurrences(rows)
    if row < len(trained.indptr) - 1 and divisor:
        contributions["liked_together"] = _get_weights(trained.select_rows(rows), target_rows) / divisor
    contributions["liked_together_lately"] = _get_weights(live, target_rows)
    return _add_quality_penalty(contributions, behaviour.quality[target_rows])


def _explain_next(ranker: "Ranker", row: int, target_rows: np.ndarray) -> dict[str, np.ndarray]:
    behaviour = get_behaviour_signals(ranker)
    rows = np.array([row], np.int32)
    trained, live = behaviour.get_successors(rows)
    series = ranker.content.series.get_successors(
        rows, SERIES_DEPTH, ranker.catalogue.listed & (behaviour.quality >= MIN_QUALITY)
    )
    contributions = {
        "taken_next": _get_weights(trained, target_rows),
        "taken_next_lately": _get_weights(live, target_rows),
    }
    return _add_quality_penalty(
        contributions | {"series": SERIES_WEIGHT * _get_weights(series, target_rows)}, behaviour.quality[target_rows]
    )


def _get_weights(table: SparseRows, target_rows: np.ndarray) -> np.ndarray:
    """Return the weight of each of `target_rows` in the single-row `table`, or 0."""
    return (target_rows[:, None] == table.keys) @ table.weights


def _add_quality_penalty(contributions: dict[str, np.ndarray], quality: np.ndarray) -> dict[str, np.ndarray]:
    return contributions | {"low_ratings": sum(contributions.values()) * (quality * (quality >= MIN_QUALITY) - 1)}


def _explain_by_field(
    content: ContentSnapshot, matcher: Matcher, row: int, target_rows: np.ndarray
) -> dict[str, np.ndarray]:
    query = matcher.encode_query(content.store.select(np.array([row]), matcher.required_features))
    targets = matcher.encode_item(content.store.select(target_rows, matcher.required_features))
    pairs = np.zeros(len(target_rows), np.int64), np.arange(len(target_rows))
    contributions = dict(zip(FIELDS, compute_overlap(query.terms, targets.terms, *pairs).products.T, strict=True))
    if query.sets and targets.sets:
        shared_ancestors = compute_overlap(query.sets, targets.sets, *pairs).counts[:, PARENT]
        contributions["parent"] = query.jaccard_weight * compute_jaccard(
            shared_ancestors, query.sets.sizes, targets.sets.sizes
        )
    width = min(query.dense.shape[1], targets.dense.shape[1])
    products = targets.dense[:, :width] * query.dense[:, :width]
    by_text, by_embedding = np.hsplit(products, [content.store.model_features.sentence.shape[1]])
    return contributions | {"text_similarity": by_text.sum(axis=1), "embedding_similarity": by_embedding.sum(axis=1)}
