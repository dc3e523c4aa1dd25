"""Determines the rating scale of each domain. Only a five-star scale is assumed without settings."""

import math
from collections.abc import Collection, Iterable, Sequence

import polars as pl

from warmstart.common.errors import UserError
from warmstart.offline.input.table import Table
from warmstart.schemas.scales import Scale
from warmstart.schemas.settings import DomainSettings, Training

_FIVE_STAR_SCALE = Scale()
_UNRATED_MARKER_FRACTION = 0.1  # few sites have this fraction of real ratings at the minimum
_MIN_SAMPLE_RATINGS = 50  # this many ratings with none positive indicate a wrong threshold


def resolve_scales(
    training: Training, domains: Iterable[str], tables: Sequence[Table], dislike_ratings: Collection[float] = ()
) -> tuple[dict[str, Scale], Scale, list[str]]:
    """Return the scale of each domain, the default scale, and notes. Rejects rows outside their scale.

    `dislike_ratings` are the ratings configured for event types such as "dislike". They may be a
    site's only ratings, so they do not indicate a wrong scale.
    """
    rating = pl.col("rating")
    rating_frames = [table.frame.lazy().select("domain", "rating").drop_nulls() for table in tables]
    range_query = (
        pl.concat(rating_frames).group_by("domain").agg(low=rating.min(), high=rating.max(), n=pl.len())
        if rating_frames
        else None
    )
    observed_ranges = {
        domain: statistics for domain, *statistics in ([] if range_query is None else range_query.collect().rows())
    }

    def build_scale_error(domain: str, condition: pl.Expr, problem: str) -> UserError:
        low, high, _ = observed_ranges[domain]
        first_cell = next(
            filter(
                None,
                (table.describe_first_match((pl.col("domain") == domain) & condition, "rating") for table in tables),
            )
        )
        return UserError(
            f"Ratings in {domain} run from {low:g} to {high:g} ({first_cell}), {problem}. Set `positive` to the lowest "
            f"rating that means a like, with --positive, or for this domain alone under [domains.{domain}] in the "
            "settings. If a few rows are simply wrong, set `scale` (as in --scale 1,5) and they are skipped. If 0 or "
            '-1 means "seen, not rated", set unrated = [0, -1] under [files]. If these are counts, such as plays, '
            "name their column as `weight` under [files.ratings]."
        )

    shared_extremes = [
        value
        for domain, observed_range in observed_ranges.items()
        if domain not in training.domains
        for value in observed_range[:2]
    ]
    default_scale = _build_scale(training.positive, training.scale, shared_extremes, "")
    scales = {}
    notes = []
    for domain in domains:
        domain_settings = training.domains.get(domain, DomainSettings())
        positive = training.positive if domain_settings.positive is None else domain_settings.positive
        bounds = domain_settings.scale or training.scale
        low, high, count = observed_ranges.get(domain, (0, 0, 0))
        scale = (
            _build_scale(positive, bounds, [low, high], f" for {domain}")
            if domain in training.domains
            else default_scale
        )
        scales[domain] = scale
        if not count:
            continue
        is_binary = high <= 1 and high not in dislike_ratings
        if (
            positive is None
            and bounds is None
            and (low < _FIVE_STAR_SCALE.low or high > _FIVE_STAR_SCALE.high or is_binary)
        ):
            raise build_scale_error(
                domain, rating == (low if low < _FIVE_STAR_SCALE.low else high), "which is not a five-star scale"
            )
        if high < scale.positive and count >= _MIN_SAMPLE_RATINGS and high not in dislike_ratings:
            raise build_scale_error(domain, rating == high, f"so none is positive at {scale.positive:g} or more")
        notes.append(f"ratings in {domain} run from {scale.low:g} to {scale.high:g}, positive from {scale.positive:g}")
        if low <= 0 and count >= _MIN_SAMPLE_RATINGS and _is_likely_unrated_marker(tables, domain, low):
            notes.append(f"  many are {low:g}, a dislike; if that means not rated, set unrated = {low:g} under [files]")
        for table in tables if low < scale.low or high > scale.high else ():
            is_out_of_range = (pl.col("domain") == domain) & ~rating.is_between(scale.low, scale.high)
            table.reject_rows(
                is_out_of_range, f"rating is off the `scale` of {domain}, {scale.low:g} to {scale.high:g}", "rating"
            )
    for domain in sorted(training.domains.keys() - scales.keys()):  # its items may arrive on the stream later
        domain_settings = training.domains[domain]
        positive = training.positive if domain_settings.positive is None else domain_settings.positive
        scales[domain] = _build_scale(positive, domain_settings.scale or training.scale, [], f" for {domain}")
        notes.append(f"the settings have [domains.{domain}], but no item is in that domain")
    return scales, default_scale, notes


def _is_likely_unrated_marker(tables: Sequence[Table], domain: str, min_rating: float) -> bool:
    """Return whether `min_rating` is so frequent in `domain` that it probably means "not rated"."""
    ratings = pl.concat([table.frame.filter(pl.col("domain") == domain)["rating"].drop_nulls() for table in tables])
    return (ratings == min_rating).sum() >= _UNRATED_MARKER_FRACTION * len(ratings) and ratings.n_unique() > 2


def _build_scale(
    positive: float | None, bounds: tuple[float, float] | None, observed_ratings: list[float], message_suffix: str
) -> Scale:
    """Return a validated scale. If `bounds` is None, they are inferred from `observed_ratings`."""
    if not all(math.isfinite(value) for value in (positive or 0, *(bounds or ()))):
        raise UserError(f"`positive` and `scale`{message_suffix} must be finite numbers.")
    if positive is None:
        if bounds and not (bounds[1] == _FIVE_STAR_SCALE.high and _FIVE_STAR_SCALE.low <= bounds[0] <= 1):
            raise UserError(
                f"The scale{message_suffix} is not five stars. Set `positive` to the lowest rating that is a like."
            )
        positive = _FIVE_STAR_SCALE.positive
        bounds = bounds or (_FIVE_STAR_SCALE.low, _FIVE_STAR_SCALE.high)
    values = [positive, *observed_ratings] if observed_ratings else [positive, _FIVE_STAR_SCALE.high]
    low, high = bounds or (
        -_round_up_to_scale_maximum(-min(values)) if min(values) < 0 else 0,
        _round_up_to_scale_maximum(max(values)),
    )
    if not (low <= positive <= high and low < high):
        raise UserError(
            f"`positive`{message_suffix} is {positive:g}, which is not within the `scale`, {low:g} to {high:g}."
        )
    return Scale(low, high, positive)


def _round_up_to_scale_maximum(value: float) -> float:
    """Return the smallest conventional scale maximum (1, 5, 10, 100...) that is at least `value`."""
    return 1 if value <= 1 else 5 if value <= 5 else 10 ** math.ceil(math.log10(value))
