"""Ranks the items that are bought together with an item, or with the items of a cart."""

import numpy as np

from warmstart.ranking.core.top_k import TopK
from warmstart.ranking.ranker import Ranker
from warmstart.ranking.related.behaviour import get_behaviour_signals
from warmstart.ranking.related.related_ranker import RelatedRanker


def rank_bought_together(ranker: Ranker, rows: np.ndarray, size: int, allowed: np.ndarray | None, domain: int) -> TopK:
    """Return the complements in `domain` of each of the primary `rows`. Lists are not padded with popular items."""
    return RelatedRanker(ranker.content, get_behaviour_signals(ranker), domain, size, allowed).rank_complements(rows)


def rank_cart_complements(
    cart_rows: np.ndarray, ranker: Ranker, _: np.ndarray, size: int, allowed: np.ndarray | None, domain: int
) -> TopK:
    """Return one list of the items in `domain`, by the sum of their scores with each of `cart_rows`."""
    links = ranker.objective.complements.get_links(_get_distinct_primaries(ranker, cart_rows))
    related_ranker = RelatedRanker(ranker.content, get_behaviour_signals(ranker), domain, size, allowed)
    return related_ranker.rank_evidence(links._replace(indptr=links.indptr[[0, -1]]))


def find_strongest_source(ranker: Ranker, cart_rows: np.ndarray, row: int) -> tuple[int, float] | None:
    """Return the one of `cart_rows` that adds most to the score of `row`, and the sum of all. None if that is 0."""
    primary_rows = _get_distinct_primaries(ranker, cart_rows)
    links = ranker.objective.complements.get_links(primary_rows)
    scores = links.weights * (links.keys == ranker.catalogue.groups.get_primary_row(row))
    if not scores.any():
        return None
    is_source = ranker.catalogue.groups.get_primary_rows(cart_rows) == primary_rows[links.row_indices[scores.argmax()]]
    return int(cart_rows[is_source][0]), float(scores.sum())


def _get_distinct_primaries(ranker: Ranker, rows: np.ndarray) -> np.ndarray:
    """Return the distinct primaries of `rows` in order of id hash, so that sums are equal in every worker."""
    primary_rows = np.unique(ranker.catalogue.groups.get_primary_rows(rows))
    return primary_rows[np.argsort(ranker.catalogue.ids.hashes[primary_rows])]
