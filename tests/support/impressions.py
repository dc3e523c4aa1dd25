"""Builds impressions for tests, both in their stored form and as ranking input."""

import numpy as np

from warmstart.ranking.impressions.attribution import Responses
from warmstart.ranking.impressions.conversion_rates import SiteExposures
from warmstart.ranking.impressions.exposures import build_exposures
from warmstart.ranking.live.retention import select_recent_entries
from warmstart.schemas.impressions import SEPARATOR
from warmstart.schemas.settings import Settings
from warmstart.store.impressions import impression_logs
from warmstart.worker.impressions.impression_adapter import apply_impression_fatigue

RETENTION_MS = Settings().impression_retention_ms


def encode_impression_log(user_impressions):
    """Return the stored log of `user_impressions`, each (time, items) or (time, items, list name)."""
    bodies = ((time, [*(name or ["home"]), "", *items]) for time, items, *name in user_impressions)
    return b"".join(impression_logs.encode_record(time, SEPARATOR.join(map(str.encode, body))) for time, body in bodies)


def build_impressions(impressions_by_user, since=0):
    user_count = len(impressions_by_user)
    return impression_logs.read_retained_records(
        [*map(encode_impression_log, impressions_by_user)], np.arange(user_count), np.full(user_count, since)
    ).to_impressions(user_count)


def learn_from_impressions(ranker, histories, impressions_by_user, activity=None, user_ids=None, responses=None):
    """Return `ranker` with signals from `impressions_by_user`, and `histories` with fatigue applied."""
    user_indices = np.repeat(np.arange(len(impressions_by_user)), np.diff(histories.indptr))
    responses = responses or Responses(
        user_indices, ranker.catalogue.ids.hashes[histories.rows], histories.times, histories.ratings
    )
    exposures, _ = build_exposures(build_impressions(impressions_by_user), responses, ranker.catalogue, RETENTION_MS)
    end_ms = max((time + 1 for user_impressions in impressions_by_user for time, *_ in user_impressions), default=0)
    activity = histories.filter_entries(np.zeros(len(user_indices), bool)) if activity is None else activity
    ranker = ranker.with_activity(activity, SiteExposures(select_recent_entries(exposures, -1), end_ms, RETENTION_MS))
    if not ranker.impressions:
        return ranker, histories
    user_impressions = build_impressions(impressions_by_user, ranker.impressions.since)
    return ranker, apply_impression_fatigue(
        histories, user_ids or [f"user-{n}" for n in range(len(impressions_by_user))], user_impressions, ranker
    )
