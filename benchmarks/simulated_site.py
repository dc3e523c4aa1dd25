"""Runs the pipeline on a simulated site whose user preferences and item appeal are hidden from the ranker.

P(conversion at 1-based position p) = 0.5 * appeal * (1 in the user's topic, else 0.1) * p ^ -0.5.
Appeal ranges from 0.02 to 1, is mostly low, and is independent of the item's text. Each ignored
impression multiplies the user's later probability for that item by `repeat_decay`.
"""

from typing import NamedTuple

import numpy as np

from tests.support.models import NOW, make_dataset, make_model, make_ranker
from warmstart.common.packed_strings import PackedStrings
from warmstart.ranking.core.batches import Histories
from warmstart.ranking.core.sparse_rows import build_indptr
from warmstart.ranking.impressions.attribution import Responses
from warmstart.ranking.impressions.conversion_rates import SiteExposures
from warmstart.ranking.impressions.exposures import build_exposures
from warmstart.ranking.impressions.fatigue import with_fatigue
from warmstart.ranking.live.retention import select_recent_entries
from warmstart.ranking.pipeline import Pipeline
from warmstart.ranking.policy.rules import Rules
from warmstart.schemas.events import Item, ItemChange
from warmstart.schemas.impressions import SEPARATOR
from warmstart.schemas.settings import Settings
from warmstart.schemas.times import DAY_MS, HOUR_MS
from warmstart.store.impressions import impression_logs

_TOPICS = ("astronomy", "baking", "chess", "diving", "economics", "fishing", "gardening", "history")
_ROUND_MS = 6 * HOUR_MS
_MIN_GOOD_APPEAL = 0.5
_DISCOVERY_CONVERSIONS = 20  # an item counts as discovered after this many conversions
# "new_share" reserves the last position for `new`, without exploration.
MODES = ("no impressions", "no exploration", "new_share", "exploration")


class SimulationConfig(NamedTuple):
    user_count: int = 2000
    item_count: int = 800
    round_count: int = 60  # in each, a fifth of the users see a list of ten
    arrivals_per_round: int = 2  # new items per round, during the first half of the rounds
    repeat_decay: float = 0.7


class Outcome(NamedTuple):
    conversions: int
    good_items: int  # new items whose appeal is at least _MIN_GOOD_APPEAL
    discovered_items: int  # good items that reached _DISCOVERY_CONVERSIONS
    days_to_discovery: float  # mean over good items; an undiscovered item counts until the end


class SimulatedSite:
    def __init__(self, config: SimulationConfig, seed: int) -> None:
        rng = np.random.default_rng(seed)
        self._config = config
        self._seed = seed
        total_items = config.item_count + config.arrivals_per_round * (config.round_count // 2)
        self._item_topics = rng.integers(len(_TOPICS), size=total_items)
        self._user_topics = rng.integers(len(_TOPICS), size=config.user_count)
        self._appeal = 0.02 + 0.98 * rng.beta(0.7, 2.5, total_items)
        self._items = [
            Item(f"item-{n}", "shows", title=f"{_TOPICS[topic]} word{rng.integers(50)}", categories=(_TOPICS[topic],))
            for n, topic in enumerate(self._item_topics)
        ]
        interest = self._compute_interest(np.arange(config.user_count)[:, None], np.arange(config.item_count)[None])
        self._initial_rows = np.argsort(rng.exponential(size=interest.shape) / interest, axis=1)[:, :6]
        views = [
            (user, self._items[row].item_id, None) for rows in self._initial_rows.T for user, row in enumerate(rows)
        ]
        self._model = make_model(make_dataset(self._items[: config.item_count], views))

    def run(self, mode: str) -> Outcome:
        """Simulate all rounds in `mode`. Every mode uses the same visitors and random numbers."""
        config = self._config
        rng = np.random.default_rng(self._seed)
        ranker = make_ranker(self._model)
        user_ids = [f"user-{user}" for user in range(config.user_count)]
        logs = [b""] * config.user_count
        hashes = PackedStrings.from_list([user_id.encode() for user_id in user_ids]).compute_hashes()
        all_users = np.arange(config.user_count)
        conversion_times, impression_counts = np.zeros((2, config.user_count, len(self._items)), np.int64)
        conversion_times[all_users[:, None], self._initial_rows] = 1 + np.arange(self._initial_rows.shape[1])
        rules = Rules(size=10, min_depth=30, explore=mode == "exploration", new_share=0.1 * (mode == "new_share"))
        impression_ttl_ms = Settings().impression_retention_ms
        for round_index in range(config.round_count):
            now = NOW + round_index * _ROUND_MS
            first_new_row = config.item_count + round_index * config.arrivals_per_round
            new_items = self._items[first_new_row : first_new_row + config.arrivals_per_round]
            ranker = make_ranker(
                self._model, [ItemChange(item.item_id, item, arrived_at_ms=now) for item in new_items], ranker
            )
            histories = _build_histories(conversion_times)
            site_exposures = None
            impressions = impression_logs.read_retained_records(
                logs, all_users, np.zeros_like(all_users)
            ).to_impressions(config.user_count)
            if mode != "no impressions":
                users = np.repeat(all_users, np.diff(histories.indptr))
                items = ranker.catalogue.ids.hashes[histories.rows]
                responses = Responses(users, items, histories.times, histories.ratings)
                exposures, _ = build_exposures(impressions, responses, ranker.catalogue, impression_ttl_ms)
                site_exposures = SiteExposures(select_recent_entries(exposures, 0), now, impression_ttl_ms)
            ranker = ranker.with_activity(
                select_recent_entries(histories, self._model.description.learned_until), site_exposures
            )
            if ranker.impressions:
                histories = with_fatigue(histories, hashes, impressions, ranker.catalogue.ids, ranker.impressions.now)
            visitors = np.flatnonzero(rng.random(config.user_count) < 0.2)
            lists = Pipeline(ranker).rank_for_users(histories.select_users(visitors), [rules]).items[:, 0]
            pairs = visitors[:, None], lists
            probabilities = (
                0.5
                * self._compute_interest(*pairs)
                * np.arange(1, 11) ** -0.5
                * config.repeat_decay ** impression_counts[pairs]
            )
            is_converted = rng.random(lists.shape) < probabilities
            conversion_times[pairs] = is_converted * (now + 1 + np.arange(10))
            impression_counts[pairs] = impression_counts[pairs] + 1
            for user, rows in zip(visitors.tolist(), lists, strict=True):
                body = SEPARATOR.join(map(str.encode, ["home", "", *ranker.catalogue.ids.get_ids(rows)]))
                logs[user] += impression_logs.encode_record(now, body)
        return self._compute_outcome(conversion_times)

    def _compute_interest(self, users: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return self._appeal[rows] * np.where(self._user_topics[users] == self._item_topics[rows], 1, 0.1)

    def _compute_outcome(self, conversion_times: np.ndarray) -> Outcome:
        config = self._config
        good_items = np.flatnonzero(self._appeal[config.item_count :] >= _MIN_GOOD_APPEAL)
        end = NOW + config.round_count * _ROUND_MS
        discovery_times = np.sort(
            np.where(conversion_times > 0, conversion_times, end)[:, config.item_count + good_items], axis=0
        )[_DISCOVERY_CONVERSIONS - 1]
        days = (discovery_times - NOW - good_items // config.arrivals_per_round * _ROUND_MS) / DAY_MS
        return Outcome(
            int((conversion_times > NOW).sum()),
            len(good_items),
            int((discovery_times < end).sum()),
            round(float(days.mean()), 2),
        )


def _build_histories(conversion_times: np.ndarray) -> Histories:
    """Return the conversions as views. Items enter the catalogue in order, so an item's number is its row."""
    users, rows = np.nonzero(conversion_times)
    order = np.lexsort((conversion_times[users, rows], users))
    indptr = build_indptr(np.bincount(users, minlength=len(conversion_times)))
    views = np.full(len(rows), np.nan, np.float32)
    return Histories.from_single_interactions(
        indptr, rows[order].astype(np.int32), views, conversion_times[users, rows][order], views != 0
    )
