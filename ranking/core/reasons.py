"""The breakdown of an item's score for a user."""

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

Key = TypeVar("Key")


class Reason(NamedTuple):
    score: float
    signals: dict[str, float]  # each signal's contribution, largest first; they sum to `score`
    history: dict[int, float]  # each history item's contribution by row, largest first
    top_sources: Mapping[str, int] = {}  # per link signal: the liked row that contributed most, if any

    @staticmethod
    def from_contributions(signals: dict[str, float], history: dict[int, float]) -> "Reason":
        return Reason(float(sum(signals.values())), _sort_contributions(signals), _sort_contributions(history))

    def with_boost(self, boost: float) -> "Reason":
        """Return the reason for a score that is multiplied by `boost`, with the difference as the signal "boost"."""
        signals = _sort_contributions(self.signals | {"boost": self.score * (boost - 1)})
        return self._replace(score=self.score * boost, signals=signals)


def _sort_contributions(contributions: dict[Key, float]) -> dict[Key, float]:
    return {key: float(value) for key, value in sorted(contributions.items(), key=lambda pair: -pair[1]) if value}
