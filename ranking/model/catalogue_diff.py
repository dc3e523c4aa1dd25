"""Detection of catalogue changes that can affect a list."""

import numpy as np

from warmstart.ranking.model.catalogue import Catalogue


def can_affect_lists(before: Catalogue, after: Catalogue) -> bool:
    """Return whether `after` differs from its ancestor `before` in a way that can change a list.

    Attributes are not compared here: they matter only if a filter reads them.
    """
    arrays = (
        (
            catalogue.domain,
            catalogue.revision,
            catalogue.new_since,
            catalogue.is_available,
            catalogue.is_new,
            catalogue.groups.primary_rows,
        )
        for catalogue in (before, after)
    )
    return before.deleted != after.deleted or not all(map(np.array_equal, *arrays))
