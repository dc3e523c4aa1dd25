"""Checks every two seconds that Redis is still the primary, cannot evict keys and has not lost any."""

import logging

from warmstart.common.errors import Unavailable
from warmstart.schemas.settings import Settings
from warmstart.store.coordination import eviction, offset_store, shared_state
from warmstart.worker import metrics
from warmstart.worker.background import BackgroundJob

_INTERVAL_SECONDS = 2
log = logging.getLogger(__name__)


class UnsafeEvictionPolicy(Unavailable):
    """Redis has a `maxmemory-policy` that can evict histories."""


class RedisMonitor(BackgroundJob):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._client = metrics.create_redis_client(settings)
        self._policy_error: str | None = None
        self._has_checked_info = False

    def run_step(self) -> float:
        client = self._client
        client.check_sentinel_primary()
        if not self._has_checked_info and not client.get_info("memory"):
            log.warning(
                "Cannot read the maxmemory-policy of Redis. Grant its user +info, to detect eviction before a loss."
            )
        self._has_checked_info = True
        if policy := eviction.find_unsafe_policy(client):
            self._policy_error = (
                f"Redis at {client.address} may evict histories (maxmemory-policy is {policy.name}). "
                "Set maxmemory-policy to noeviction or volatile-lru."
            )
            if policy.has_evicted:
                eviction.mark_keys_lost(client)
            raise UnsafeEvictionPolicy(self._policy_error)
        if eviction.has_lost_keys(client):
            log.critical(
                "Redis at %s has lost keys, and is rebuilt from Kafka. Unless a node came back empty, it evicted them: "
                "set maxmemory-policy to noeviction or volatile-lru.",
                client.address,
            )
            offset_store.delete_offsets(client)
            shared_state.initialise_state(client, after_loss=True)
            eviction.write_canaries(client)
        self._policy_error = None
        return _INTERVAL_SECONDS

    def require_safe_policy(self) -> None:
        """Raise `UnsafeEvictionPolicy` if the last check found one, since any write could evict a history."""
        if self._policy_error:
            raise UnsafeEvictionPolicy(self._policy_error)
