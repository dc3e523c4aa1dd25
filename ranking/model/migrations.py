"""In-memory migration of a model from an earlier format to the current one. Its files are not modified."""

from typing import Any

import msgspec
import numpy as np

from warmstart.common.packed_strings import PackedStrings
from warmstart.ranking.core.neighbours import NO_NEIGHBOURS
from warmstart.ranking.core.sparse_rows import SparseRows
from warmstart.ranking.model.columns import pack_columns
from warmstart.ranking.model.model import Description
from warmstart.ranking.model.parts import HALF_LIVES_MS, PRIOR_LIKES, Popularity
from warmstart.ranking.model.serialisation import FlatValues, flatten_parts
from warmstart.ranking.model.series_keys import SeriesKeys
from warmstart.schemas.events import Item
from warmstart.schemas.times import NEVER

# In a format 1 name, the first matching prefix is replaced.
_RENAMED_PREFIXES = {
    "items.id_": "items.ids.",
    "items.records": "items.records.data",
    "items.record_": "items.records.",
    "input.pairs_": "input.pairs.",
    "neighbours.rows": "neighbours.keys",
    "cells.": "ivf.",
    "similar.rows": "features.similar.keys",
    "similar.": "features.similar.",
    "traits.audience": "features.factors",
    "traits.reach": "features.factor_norm",
    "traits.appeal": "features.popularity",
    "traits.prospects": "features.like_estimates",
    "traits.viewers": "features.top_coviews",
    "traits.company": "features.coviewed",
    "traits.kinship": "features.neighbour_summary",
    "traits.kin": "features.neighbour_shares",
    "traits.sizes": "features.term_counts",
    "traits.makers": "features.creators",
    "traits.": "features.",
    "audience.appeal": "cold_start.popularity",
    "audience.": "cold_start.factor_map.",
    "mixes.items": "cold_start.item_retriever",
    "mixes.users": "cold_start.user_retriever",
    "trees.": "cold_start.trees.",
    "blend.fit": "blend.weights",
    "audience_links.": "blend.collaborative.",
    "content_links.": "blend.content.",
    "factors.": "blend.factors.",
    "plain_blend.fit": "content_blend.weights",
    "plain_links.": "content_blend.content.",
}
# Likewise for the keys of the JSON objects that hold weights.
_RENAMED_WEIGHT_PREFIXES = {
    "meaning": "text_similarity",
    "company_meaning": "coviewed_text_similarity",
    "company_": "coviewed_",
    "audience": "factors",
    "taste": "factor_direction",
    "appeal": "predicted_popularity",
    "kin": "similar_items_coviewed",
    "makers": "creators",
}


def upgrade_values(values: FlatValues, stored_format: int) -> FlatValues:
    """Return `values` in the current format, by applying the migration of each format from `stored_format` on."""
    for upgrade in (_upgrade_format_1, _upgrade_format_2)[stored_format - 1 :]:
        values = upgrade(values)
    return values


def upgrade_description(description: Description, stored_format: int) -> Description:
    if stored_format == 1:
        return msgspec.structs.replace(description, learned_until=description.trained_at)
    return description


def _upgrade_format_1(stored: FlatValues) -> FlatValues:
    values = {
        _replace_prefix(name, _RENAMED_PREFIXES).replace("bounds", "indptr"): value for name, value in stored.items()
    }
    for name in {"cold_start.item_retriever", "cold_start.user_retriever"} & values.keys():
        values[name] = {_replace_prefix(key, _RENAMED_WEIGHT_PREFIXES): weight for key, weight in values[name].items()}
    likes = values["popularity.likes"]
    for name in {"blend.weights", "content_blend.weights"} & values.keys():
        values[name] = _upgrade_blend_weights(values[name], float(likes.sum()))
    recent = np.zeros((len(HALF_LIVES_MS), 0), np.float32)
    first_times = np.full(len(likes), NEVER)
    items = _decode_items(values)
    added = {
        "items.series": SeriesKeys.from_items(items),
        "items.columns": pack_columns(items),
        "popularity": Popularity(likes, likes, np.zeros_like(likes), likes, recent, first_times),
        "successors": SparseRows.empty(len(likes), np.int32),
        "content_blend.collaborative": NO_NEIGHBOURS,
    }
    return values | flatten_parts(added)


def _upgrade_format_2(stored: FlatValues) -> FlatValues:
    """Set the weights that format 3 added to the values under which a format 2 model ranks as it was fitted."""
    upgraded = dict(stored)
    upgraded["features.embedding"] = np.zeros((len(stored["items.domain"]), 0), np.int8)
    for name in {"blend.weights", "content_blend.weights"} & stored.keys():
        weights = stored[name]
        upgraded[name] = weights | {"history": weights["history"] | {"daily_decay": 0.0}}
        if "repeats" in weights:  # format 1 had none
            upgraded[name]["repeats"] = [*weights["repeats"], 0.0]
    if len(stored["items.series.rows"]):  # format 3 added the column of `parent`
        upgraded |= flatten_parts({"items.columns": pack_columns(_decode_items(stored))})
    if "blend.weights" in stored and stored["popularity.recent"].size:  # a replay fitted the trend, with no support
        weights = upgraded["blend.weights"]
        upgraded["blend.weights"] = weights | {"trend": weights["trend"] | {"support": 0.0}}
    return upgraded


def _decode_items(values: FlatValues) -> list[Item]:
    records = PackedStrings(values["items.records.data"], values["items.records.indptr"]).to_list()
    return list(map(msgspec.json.Decoder(Item).decode, records))


def _upgrade_blend_weights(old_weights: dict[str, Any], total_likes: float) -> dict[str, Any]:
    """Convert format 1 weights, which held a weight per like and let any low rating count in an item's favour."""
    history = {
        "recency_decay": old_weights["fading"],
        "lukewarm": old_weights["dislike"],
        "dislike": min(old_weights["dislike"], 0),
    }
    return old_weights | {
        "popularity": [like_weight * (total_likes + PRIOR_LIKES) for like_weight in old_weights["like_worth"]],
        "history": history,
    }


def _replace_prefix(name: str, prefixes: dict[str, str]) -> str:
    return next((new + name.removeprefix(old) for old, new in prefixes.items() if name.startswith(old)), name)
