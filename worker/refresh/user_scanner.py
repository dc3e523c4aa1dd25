"""Scans the users page by page, and brings their stored lists up to date with the current snapshot."""

from warmstart.schemas.lists import get_user_keys
from warmstart.schemas.settings import Settings
from warmstart.store import list_codec
from warmstart.store.coordination.shared_state import SharedState
from warmstart.store.users import user_scans
from warmstart.store.users.user_scans import IDLE, RECENT, REMOVAL, ScanProgress, ShardScan
from warmstart.store.users.user_store import SHARD_COUNT
from warmstart.worker import metrics
from warmstart.worker.lists.user_lists import UserListWriter
from warmstart.worker.scheduler import Priority, WorkKind, WorkRequest
from warmstart.worker.snapshot.holder import SnapshotHolder
from warmstart.worker.snapshot.snapshot import Snapshot

PAGE_SIZE = 400
_SCAN_KINDS = {WorkKind.REMOVALS: REMOVAL, WorkKind.RECENT_USERS: RECENT, WorkKind.IDLE_USERS: IDLE}


def get_priority(version: int, state: SharedState) -> Priority:
    """Return the priority of refreshing data that is at `version`."""
    if version < state.model_swap_version:
        return Priority.IMMEDIATE
    return Priority.BUDGETED if version < state.last_effective_version else Priority.ROUTINE


class UserScanner:
    def __init__(self, settings: Settings, holder: SnapshotHolder) -> None:
        self._client = metrics.create_redis_client(settings)
        self._list_writer = UserListWriter(self._client, holder)

    def get_requests(self, snapshot: Snapshot, progress: ScanProgress) -> list[WorkRequest]:
        requests = []
        if progress.get_available_scans(REMOVAL, snapshot.catalogue_version):
            requests.append(WorkRequest(WorkKind.REMOVALS, Priority.IMMEDIATE))
        if snapshot.is_stale(progress.state):  # any list that it wrote would be stale
            return requests
        if progress.stale_user_count:
            requests.append(WorkRequest(WorkKind.STALE_USERS, Priority.IMMEDIATE))
        for kind in (WorkKind.RECENT_USERS, WorkKind.IDLE_USERS):
            if scans := progress.get_available_scans(_SCAN_KINDS[kind], snapshot.signals_version):
                requests.append(
                    WorkRequest(kind, get_priority(min(scan.completed_version for scan in scans), progress.state))
                )
        return requests

    def run_step(self, request: WorkRequest, snapshot: Snapshot, progress: ScanProgress) -> float:
        if request.kind == WorkKind.STALE_USERS:
            stale_marks = user_scans.sample_stale_users(self._client, PAGE_SIZE)
            self._rewrite_lists(list(stale_marks))
            user_scans.clear_stale_users(self._client, stale_marks)
            return 0
        scan_kind = _SCAN_KINDS[request.kind]
        version, page_size = (
            (snapshot.catalogue_version, 4 * PAGE_SIZE)
            if scan_kind == REMOVAL
            else (snapshot.signals_version, PAGE_SIZE)
        )
        scans = progress.get_available_scans(scan_kind, version)
        if request == (WorkKind.RECENT_USERS, Priority.ROUTINE):
            # Finish one shard at a time. Otherwise newly active users push a user back by up to two rounds.
            scans.sort(key=lambda scan: not progress.scans[scan_kind][scan.shard].spans)
        for scan in scans:
            if page := user_scans.lease_page(self._client, progress, scan, snapshot.catalogue_version, page_size):
                self._rewrite_lists(
                    self._find_users_with_removed_items(page.user_ids, page.scan, snapshot, progress)
                    if scan_kind == REMOVAL
                    else page.user_ids
                )
                user_scans.complete_page(self._client, page)
                return (len(page.user_ids) + 1) / (page.total_user_count + 1) / SHARD_COUNT
        return 0

    def _find_users_with_removed_items(
        self, user_ids: list[str], scan: ShardScan, snapshot: Snapshot, progress: ScanProgress
    ) -> list[str]:
        """Return those of `user_ids` whose stored lists contain an item removed since `scan` last completed."""
        removed_ids = snapshot.get_removed_ids_after(scan.completed_version)
        if removed_ids is None:
            return user_ids
        affected_ids: set[str] = set()
        for list_name in progress.state.user_lists if removed_ids else ():
            stored_lists = self._client.get_many(get_user_keys(self._client.prefix, user_ids, list_name))
            affected_ids.update(
                user_ids[index] for index in list_codec.find_values_containing(stored_lists, removed_ids)
            )
        return list(affected_ids)

    def _rewrite_lists(self, user_ids: list[str]) -> None:
        for start in range(0, len(user_ids), 2 * PAGE_SIZE):
            self._list_writer.rewrite_lists(user_ids[start : start + 2 * PAGE_SIZE])
