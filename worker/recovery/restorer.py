"""Keeps Redis up to date with the changelog: immediately after possible data loss, and periodically."""

import time
from functools import partial

from warmstart.schemas.settings import Settings
from warmstart.worker import metrics
from warmstart.worker.background import BackgroundJob
from warmstart.worker.kafka.changelog import Changelog
from warmstart.worker.recovery.catalogue_records import ItemRecords
from warmstart.worker.recovery.dead_letter_records import DeadLetterRecords
from warmstart.worker.recovery.erasure_records import ErasureRecords
from warmstart.worker.recovery.follower import ChangelogFollower
from warmstart.worker.recovery.identity_records import IdentityRecords
from warmstart.worker.snapshot.holder import SnapshotHolder
from warmstart.worker.snapshot.snapshot import Snapshot

CATALOGUE_FOLLOWER = "catalogue"
ERASURE_FOLLOWER = "erasures"
_RESTORE_INTERVAL_SECONDS = 10  # keeps the changelog backlog small for a starting worker
_SEGMENT_ROLL_INTERVAL_SECONDS = 3600


class Restorer(BackgroundJob):
    def __init__(self, settings: Settings, snapshot_holder: SnapshotHolder, changelog: Changelog) -> None:
        super().__init__()
        self._changelog = changelog
        self._segment_roll_due_at = 0.0
        self.changelog_backed_topics = [
            settings.items_topic,
            *(source.topic for source in settings.sources if source.kind == "items"),
        ]
        client = metrics.create_redis_client(settings)
        self._item_records = ItemRecords(client, changelog)
        self.dead_letter_records = DeadLetterRecords(client, changelog)
        self._catalogue_follower = ChangelogFollower(
            CATALOGUE_FOLLOWER,
            [self._item_records, self.dead_letter_records, self.dead_letter_records.watermark_records],
            client,
            changelog,
        )
        client = metrics.create_redis_client(settings)
        identity_records = IdentityRecords(client, snapshot_holder, changelog)
        self._users_follower = ChangelogFollower("users", [identity_records], client, changelog)
        self._create_erasure_follower = partial(_create_erasure_follower, settings, changelog)
        self._erasure_follower = self._create_erasure_follower(snapshot_holder)

    def restore_catalogue(self) -> None:
        """Restore the state that a snapshot is built from. This must not wait for a snapshot."""
        self._catalogue_follower.catch_up()
        self._item_records.migrate_records()

    def restore_erasures(self, snapshot: Snapshot) -> None:
        """Restore the erasures with the unpublished `snapshot`, so that nothing is served from an erased history."""
        holder = SnapshotHolder()
        holder.publish(snapshot)
        self._create_erasure_follower(holder).catch_up()

    def restore(self) -> None:
        """Restore all the state that an agent needs before it consumes, removals first."""
        self.restore_catalogue()
        self._erasure_follower.catch_up()
        self._users_follower.catch_up()

    def get_dead_lettered_offsets(self) -> dict[str, set[int]]:
        return self.dead_letter_records.get_offsets()

    def run_step(self) -> float:
        self.restore()
        if time.monotonic() >= self._segment_roll_due_at:
            self._changelog.allow_segment_roll()
            self._segment_roll_due_at = time.monotonic() + _SEGMENT_ROLL_INTERVAL_SECONDS
        return _RESTORE_INTERVAL_SECONDS


def _create_erasure_follower(settings: Settings, changelog: Changelog, holder: SnapshotHolder) -> ChangelogFollower:
    client = metrics.create_redis_client(settings)
    user_lists = IdentityRecords(client, holder, changelog).user_lists
    return ChangelogFollower(ERASURE_FOLLOWER, [ErasureRecords(client, changelog, user_lists)], client, changelog)
