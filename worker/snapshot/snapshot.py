"""An immutable view of the model and catalogue at one catalogue version, from which lists are ranked."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from warmstart.common.packed_strings import PackedStrings
from warmstart.ranking.core.batches import Histories, RankedLists
from warmstart.ranking.model.catalogue import Catalogue
from warmstart.ranking.pipeline import Pipeline
from warmstart.ranking.policy.filtering import FilterEvaluator
from warmstart.ranking.policy.rule_changes import find_next_change_ms
from warmstart.ranking.policy.rules import Rules
from warmstart.ranking.ranker import Ranker
from warmstart.ranking.related.item_lists import ItemPage
from warmstart.schemas import limits
from warmstart.schemas.event_types import DeclaredTypes
from warmstart.schemas.settings import Settings
from warmstart.schemas.times import NEVER
from warmstart.store import list_codec
from warmstart.store.coordination.shared_state import SharedState
from warmstart.store.history.history import MergedHistories
from warmstart.worker.snapshot.entry_types import summarise_stored_types
from warmstart.worker.snapshot.named_lists import build_item_rules, build_rules_by_name, select_stored_rules

MAX_TRACKED_REMOVALS = 1024
_MAX_ENCODED_BATCH_BYTES = 32 << 20  # bounds the lists that are encoded in one batch


class RowMappingId:
    """A token, compared by identity. Snapshots that share one assign the same rows to streamed items."""


@dataclass(frozen=True, eq=False)
class Snapshot:
    ranker: Ranker
    filtering: FilterEvaluator
    settings: Settings
    fingerprint: str  # hash of the model and the list-affecting settings
    redis_generation: str
    catalogue_version: int
    removals: tuple[tuple[int, int], ...]  # (catalogue version, row) of the latest items to remove from lists
    row_mapping_id: RowMappingId
    last_effective_version: int  # the last catalogue version that could have changed an item's lists
    signals_version: int = 0  # the live signals include all history and catalogue changes up to this version

    @property
    def catalogue(self) -> Catalogue:
        return self.ranker.catalogue

    @property
    def learned_until(self) -> int:
        """The model's training cutoff in epoch milliseconds. Only later entries affect the live signals."""
        return self.catalogue.model.description.learned_until if self.ranker.method.learns_from_stream else NEVER

    @cached_property
    def anonymous_ids(self) -> frozenset[str]:
        """The user ids that stand for a guest, in the model or in the settings."""
        return frozenset((*self.catalogue.model.description.training.anonymous_ids, *self.settings.anonymous_ids))

    @cached_property
    def event_types(self) -> DeclaredTypes:
        """The model's event types, plus those that the settings have added or changed since."""
        return self.catalogue.model.description.training.event_types | self.settings.event_types

    @cached_property
    def served_domains(self) -> dict[str, int]:
        """Name -> index of each domain that has lists: the model's, and others that have a listable item."""
        catalogue = self.catalogue
        trained_domain_count = len(self.catalogue.model.description.domains)
        return {
            name: domain_index
            for domain_index, name in enumerate(catalogue.domains)
            if domain_index < trained_domain_count or catalogue.listed[catalogue.domain == domain_index].any()
        }

    @cached_property
    def pipeline(self) -> Pipeline:
        return Pipeline(self.ranker, self.filtering)

    @cached_property
    def rules(self) -> dict[str, Rules]:
        """The rules of every domain's list and every named list, by name."""
        return build_rules_by_name(self.settings, self.served_domains, self.catalogue.now)

    @cached_property
    def item_rules(self) -> Rules:
        """The rules of every item's lists."""
        return build_item_rules(self.settings, self.catalogue.now)

    @cached_property
    def next_change_ms(self) -> int:
        """The next time at which the clock alone changes the catalogue or the result of a rule."""
        rule_settings = [self.settings.item_lists, *self.settings.lists.values()]
        return min(self.catalogue.next_change_ms, find_next_change_ms(rule_settings, self.filtering))

    @cached_property
    def stored_rules(self) -> dict[str, Rules]:
        """The rules of the lists that are stored for each user, by name."""
        return select_stored_rules(self.settings, self.rules)

    @cached_property
    def max_batch_users(self) -> int:
        """The number of users whose lists fit in `_MAX_ENCODED_BATCH_BYTES` if all ids have maximum length."""
        entry_bytes = int(np.diff(self.catalogue.ids.indptr).max(initial=0)) + 8
        max_depth = max(
            (
                variant.get_retrieval_depth(variant.size)
                for rules in self.stored_rules.values()
                for variant in rules.variants
            ),
            default=1,
        )
        list_count = max(len(self.catalogue.domains), len(self.stored_rules))
        impression_bytes = limits.MAX_IMPRESSION_LOG_BYTES if self.ranker.impressions else 0
        return max(_MAX_ENCODED_BATCH_BYTES // (list_count * 2 * max_depth * entry_bytes + impression_bytes), 1)

    def is_stale(self, state: SharedState) -> bool:
        """Return whether a scan is ahead of this snapshot, so that lists written from it could stay outdated."""
        # Outdated signals matter only during the final scan, since any other scan is followed by another.
        has_old_signals = self.signals_version < state.scan_signals_version >= state.target_version
        return state.scan_catalogue_version > self.catalogue_version or has_old_signals or not self.is_active(state)

    def is_active(self, state: SharedState) -> bool:
        """Return whether this snapshot has the fleet's active configuration and the current Redis generation."""
        return state.model == self.fingerprint and state.redis_generation == self.redis_generation

    def build_histories(self, merged: MergedHistories) -> Histories:
        """Convert `merged` to ranking input, with item ids resolved to this catalogue's rows."""
        rows = self.catalogue.ids.find_encoded(merged.values.data, merged.id_starts, merged.id_ends)
        hidden = merged.hidden & self.settings.hide_seen
        return Histories(
            merged.indptr,
            rows,
            merged.ratings,
            merged.times,
            hidden,
            merged.interaction_counts,
            merged.amounts,
            merged.first_times,
            merged.get_profiles(),
            types=summarise_stored_types(merged, self.catalogue.type_names),
        )

    def encode_lists(self, lists: RankedLists, now_ms: int) -> list[bytes]:
        """Return the Redis value of each list in `lists`, stamped with `now_ms`."""
        return list_codec.encode_lists(self._item_ids, lists, self.catalogue.model.version, now_ms)

    def encode_user_lists(self, lists: RankedLists, user_ids: Sequence[str], now_ms: int) -> dict[str, list[bytes]]:
        """Return, for each stored list's name, the Redis values for `user_ids` in order."""
        encoded = self.encode_lists(lists, now_ms)
        columns = {}
        for list_index, (name, rules) in enumerate(self.stored_rules.items()):
            columns[name] = encoded[list_index :: len(self.stored_rules)]
            if rules.experiment:
                variants = [variant_rules.variant or "" for variant_rules in rules.variants]
                columns[name] = list_codec.append_variants(
                    columns[name], variants, rules.experiment.assign_users(user_ids)
                )
        return columns

    def encode_item_lists(self, page: ItemPage, now_ms: int) -> list[bytes]:
        """Return the Redis value of each item in `page`, with its lists."""
        values = list_codec.append_id_lists(self.encode_lists(page.lists, now_ms), "next", self._item_ids, page.next)
        return list_codec.append_id_lists(values, "bought_together", self._item_ids, page.bought_together)

    def compute_digests(self, lists: RankedLists) -> np.ndarray:
        """Return a uint32 digest of each user's lists.

        It covers `items`, `new`, the list names, the model and the settings, but not the scores.
        """
        return list_codec.compute_list_digests(self.catalogue.ids.hashes, lists.items, lists.new, self._digest_salts)

    def get_removed_ids_after(self, catalogue_version: int) -> Sequence[bytes] | None:
        """Return the JSON-quoted ids of items removed after `catalogue_version`.

        Return None if there may be more than the `MAX_TRACKED_REMOVALS` that are tracked.
        """
        rows = [row for removal_version, row in self.removals if removal_version > catalogue_version]
        return None if len(rows) == MAX_TRACKED_REMOVALS else list_codec.encode_quoted_ids(self._item_ids, rows)

    def get_unlisted_ids_after(self, catalogue_version: int) -> Sequence[bytes]:
        """Return the JSON-quoted ids of items removed after `catalogue_version` that are still unlistable.

        If there may be more removals than are tracked, return the ids of all unlistable items.
        """
        rows = [row for removal_version, row in self.removals if removal_version > catalogue_version]
        is_listed = self.catalogue.is_available
        unlisted_rows = (
            np.flatnonzero(~is_listed).tolist()
            if len(rows) == MAX_TRACKED_REMOVALS
            else [removed_row for removed_row in rows if not is_listed[removed_row]]
        )
        return list_codec.encode_quoted_ids(self._item_ids, unlisted_rows)

    @cached_property
    def _digest_salts(self) -> np.ndarray:
        return PackedStrings.from_list(
            [f"{self.fingerprint} {name}".encode() for name in self.stored_rules]
        ).compute_hashes()

    @cached_property
    def _item_ids(self) -> PackedStrings:
        return PackedStrings(self.catalogue.ids.data, self.catalogue.ids.indptr)
