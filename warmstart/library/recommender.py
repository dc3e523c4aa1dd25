"""In-process recommendations from a trained model, using the worker's ranking pipeline."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import Any, TypedDict, Unpack

import msgspec
import numpy as np
import polars as pl

from warmstart.cli.configuration import load_settings_with_overrides
from warmstart.common.errors import BadEvent, UserError
from warmstart.library.histories import History, ItemId, read_history, to_string_list
from warmstart.ranking.core.batches import RankedLists
from warmstart.ranking.model import versions
from warmstart.ranking.model.catalogue import Catalogue
from warmstart.ranking.model.model import Model
from warmstart.ranking.pipeline import Pipeline
from warmstart.ranking.policy.filtering import bind_time
from warmstart.ranking.policy.rules import Rules
from warmstart.ranking.ranker import Ranker
from warmstart.schemas.events import RatingEvent, parse_profile
from warmstart.schemas.filters import BadRule
from warmstart.schemas.objective import inherit_event_types
from warmstart.schemas.rules import ListSettings, SeenPolicy
from warmstart.schemas.settings import Settings
from warmstart.schemas.times import get_current_time_ms

_ITEM_SCHEMA: dict[str, pl.DataType] = {
    **dict.fromkeys(["item_id", "title", "domain"], pl.String()),
    **dict.fromkeys(["authors", "categories"], pl.List(pl.String)),
}


class ListOptions(TypedDict, total=False):
    """Options that every list accepts. All except `domain` and `exclude` are settings of a named list."""

    domain: str | Sequence[str]
    exclude: Iterable[ItemId]
    filter: dict[str, Any]
    boost: Sequence[dict[str, Any]]
    pin: Sequence[ItemId | dict[str, Any]]
    max_per: dict[str, int]
    min_score_ratio: float
    rank_by_value: str
    max_per_author: int
    max_per_category: int
    new_share: float
    seen: SeenPolicy


class Recommender:
    """A trained model, returned by `train` or `load`. It is thread-safe.

    Its methods return lists as Polars frames, best item first.
    """

    def __init__(self, model: Model, settings: Settings, notes: Sequence[str] = ()) -> None:
        self._model = model
        self._settings = inherit_event_types(settings, model.description.training)
        self._latest_pipeline = Pipeline(Ranker(Catalogue(model, settings, get_current_time_ms())))
        self.domains: tuple[str, ...] = model.description.domains
        self.notes = list(notes)
        """What `train` read, skipped and learned."""

    def __repr__(self) -> str:
        return f"<Recommender of {self._model.ids.size:,} items in {', '.join(self.domains)}>"

    @cached_property
    def items(self) -> pl.DataFrame:
        """All items in the catalogue."""
        return self._build_item_frame(np.arange(self._model.ids.size))

    def recommend(
        self,
        history: History = (),
        n: int = 10,
        *,
        interests: Sequence[str] = (),
        attributes: Mapping[str, Any] | None = None,
        **options: Unpack[ListOptions],
    ) -> pl.DataFrame:
        """Return the top `n` items for one user, from all domains unless `domain` is given.

        `history` is the viewed item ids or (item id, event type) pairs, oldest first; a mapping of item id to
        rating; or a frame of the user's rows. `interests` and `attributes` are the user's profile.
        """
        rules, exclude = self._parse_options(n, options)
        histories = read_history(history, self._pipeline.catalogue, self._settings)
        if interests or attributes:
            event = {"op": "profile", "user_id": "-", "interests": to_string_list(interests), "attributes": attributes}
            try:
                histories = histories._replace(profiles=[parse_profile(msgspec.convert(event, RatingEvent))])
            except (BadEvent, msgspec.ValidationError) as error:
                raise UserError(f"Invalid profile: {error}.") from None
        return self._build_list_frame(self._pipeline.rank_for_user(histories, rules, n, exclude))

    def similar_items(self, item_id: ItemId, n: int = 10, **options: Unpack[ListOptions]) -> pl.DataFrame:
        """Return the top `n` items that are liked together with `item_id` or resemble it in content.

        They come from the item's own domain unless `domain` is given.
        """
        return self._recommend_for_item(self._pipeline.rank_related, item_id, n, options)

    def next_items(self, item_id: ItemId, n: int = 10, **options: Unpack[ListOptions]) -> pl.DataFrame:
        """Return up to `n` items that users interact with after `item_id`, or that follow it in its parent."""
        return self._recommend_for_item(self._pipeline.rank_next, item_id, n, options)

    def bought_together(
        self, item_ids: ItemId | Iterable[ItemId], n: int = 10, **options: Unpack[ListOptions]
    ) -> pl.DataFrame:
        """Return up to `n` items that share baskets with one item, or with the items of a cart."""
        if not (cart_rows := [self._get_row(item_id) for item_id in to_string_list(item_ids)]):
            raise UserError("item_ids is empty. Give one item id, or those of a cart.")
        rules, exclude = self._parse_item_options(n, options)
        lists = self._pipeline.rank_bought_together(np.array(cart_rows, np.int32), rules, n, exclude)
        return self._build_list_frame(lists)

    def popular(self, n: int = 10, **options: Unpack[ListOptions]) -> pl.DataFrame:
        """Return the top `n` items for a user without history."""
        rules, exclude = self._parse_options(n, options)
        return self._build_list_frame(self._pipeline.rank_popular(rules, n, exclude))

    def save(self, directory: str | PathLike[str]) -> str:
        """Publish the model in `directory` as the current version, and return the version number.

        Workers that use `directory` then serve it.
        """
        directory = Path(directory)
        default_domain = self._model.description.default_domain
        if (existing_domain := versions.get_default_domain(directory)) not in (None, default_domain):
            raise UserError(
                f"The models in {directory} put items without a domain in {existing_domain}, and this one in "
                f"{default_domain}. Train with default_domain={existing_domain!r}, or save to another directory."
            )
        return versions.publish_model(self._model, directory, self._settings.keep_models)

    @property
    def _pipeline(self) -> Pipeline:
        """The pipeline at the current time. It is replaced once an item is published, expires or stops being new."""
        pipeline = self._latest_pipeline
        if (now_ms := get_current_time_ms()) >= pipeline.catalogue.next_change_ms:
            pipeline = Pipeline(Ranker(pipeline.catalogue.with_changes([], now_ms), previous=pipeline.ranker))
            self._latest_pipeline = pipeline
        return pipeline

    def _recommend_for_item(
        self,
        rank_items: Callable[[int, Rules, int, np.ndarray], RankedLists],
        item_id: ItemId,
        n: int,
        options: ListOptions,
    ) -> pl.DataFrame:
        row = self._get_row(item_id)
        rules, exclude = self._parse_item_options(n, options)
        return self._build_list_frame(rank_items(row, rules, n, exclude))

    def _get_row(self, item_id: ItemId) -> int:
        [row] = self._model.ids.get_rows([str(item_id)]).tolist()
        if row < 0:
            raise UserError(f"The model has no item {item_id!r}.")
        return row

    def _parse_item_options(self, n: int, options: ListOptions) -> tuple[Rules, np.ndarray]:
        item_rules = Rules.from_item_settings(
            self._settings.item_lists, self._settings.list_size, get_current_time_ms()
        )
        return self._parse_options(n, options, item_rules)

    def _parse_options(self, n: int, options: ListOptions, item_rules: Rules | None = None) -> tuple[Rules, np.ndarray]:
        """Validate `options`, and return the list rules and the catalogue rows to exclude.

        `item_rules` must be given for an item's list, and are added to the rules.
        """
        if unknown_options := options.keys() - ListOptions.__optional_keys__:
            raise TypeError(
                f"Unknown option {min(unknown_options)}. Choose from {', '.join(ListOptions.__annotations__)}."
            )
        rule_options = {
            name: value for name, value in options.items() if value is not None and name not in ("domain", "exclude")
        }
        domains = to_string_list(options.get("domain") or ())
        if unknown_domains := [name for name in domains if name not in self.domains]:
            raise UserError(f"There is no domain {unknown_domains[0]!r}. Choose from {', '.join(self.domains)}.")
        try:
            settings = msgspec.convert(rule_options | {"size": n, "domains": domains}, ListSettings)
            rules = Rules.from_settings(settings, self._settings.list_size)
            if item_rules:
                rules = rules.with_item_rules(item_rules)
            else:
                settings.validate_filters()
            filtering = self._pipeline.filtering
            filtering.validate_fields(field for field in rules.item_fields if field not in self._settings.attributes)
        except msgspec.ValidationError as error:
            raise UserError(f"Invalid option: {str(error).replace('$.size', 'n').replace('$.', '')}.") from None
        except BadRule as error:
            raise UserError(str(error)) from None
        excluded_rows = self._model.ids.get_rows(to_string_list(options.get("exclude", ())))
        return rules.map_filters(partial(bind_time, now_ms=get_current_time_ms())), excluded_rows[excluded_rows >= 0]

    def _build_list_frame(self, lists: RankedLists) -> pl.DataFrame:
        is_filled = lists.items >= 0
        return self._build_item_frame(lists.items[is_filled]).insert_column(
            2, pl.Series("score", lists.scores[is_filled], nan_to_null=True)
        )

    def _build_item_frame(self, rows: np.ndarray) -> pl.DataFrame:
        items = list(map(self._model.get_item, rows.tolist()))
        columns = {name: [getattr(item, name) for item in items] for name in _ITEM_SCHEMA}
        return pl.DataFrame(columns, _ITEM_SCHEMA)


def load(
    directory: str | PathLike[str],
    version: str | int | None = None,
    *,
    config: str | PathLike[str] | None = None,
    **settings: Any,
) -> Recommender:
    """Load a model that `warmstart train` or `save` wrote to `directory`, by default the current version.

    Additional keyword arguments are settings.
    """
    resolved_settings = load_settings_with_overrides(settings, config)
    return Recommender(
        versions.load_model(Path(directory), None if version is None else str(version)), resolved_settings
    )
