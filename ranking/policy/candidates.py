"""A batch's ranked candidates, retrieved per user group, and at greater depth only for users who need it."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from warmstart.ranking.core.batches import RankedLists
from warmstart.ranking.policy.selection import Selection, SelectionCriteria, UserGroup

# (user indices in the batch, depth, selection) -> lists of shape (users, domains, depth)
RetrieveFunction = Callable[[np.ndarray, int, Selection], RankedLists]


class CandidateSource:
    """Retrieves candidates for one batch. Lists with the same filter and boosts can share an instance."""

    def __init__(
        self,
        retrieve: RetrieveFunction,
        groups: Sequence[UserGroup],
        get_selection: Callable[[SelectionCriteria], Selection],
    ) -> None:
        self._retrieve = retrieve
        self._groups = groups
        self._get_selection = get_selection
        self.users = np.arange(sum(len(group.users) for group in groups))
        self._full_batch_cache: dict[int, RankedLists] = {}  # by depth

    def get_ranking(self, users: np.ndarray, depth: int) -> RankedLists:
        """Return lists of shape (users, domains, depth). `users` must be ascending."""
        if len(users) < len(self.users):
            return self._retrieve_ranking(users, depth)
        if depth not in self._full_batch_cache:
            self._full_batch_cache[depth] = self._retrieve_ranking(users, depth)
        return self._full_batch_cache[depth]

    def iter_selections(self, users: np.ndarray) -> Iterator[tuple[np.ndarray, Selection]]:
        """Yield (members of `users`, selection) per group, lazily, since a selection is as large as the catalogue."""
        is_requested = np.zeros(len(self.users), bool)
        is_requested[users] = True
        for group in self._groups:
            if len(members := group.users[is_requested[group.users]]):
                yield members, self._get_selection(group.criteria)

    def _retrieve_ranking(self, users: np.ndarray, depth: int) -> RankedLists:
        group_results = [
            (members, self._retrieve(members, depth, selection)) for members, selection in self.iter_selections(users)
        ]
        if len(group_results) == 1:
            return group_results[0][1]
        order = np.argsort(np.concatenate([members for members, _ in group_results]))
        return RankedLists(
            *(np.concatenate(arrays)[order] for arrays in zip(*(lists for _, lists in group_results), strict=True))
        )
