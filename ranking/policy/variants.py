"""Assigns users to the variants of a list.

A hash of the list name and user id maps the user to [0, 1). Variants claim their shares from alternate
ends, in settings order, and the remaining users get the default. A variant therefore keeps its users when
its share grows, and with one or two variants no other user is reassigned.
"""

from collections.abc import Sequence

import numpy as np

from warmstart.common.packed_strings import PackedStrings


def assign_variants(list_name: str, shares: Sequence[float], user_ids: Sequence[str]) -> np.ndarray:
    """Return each user's index into `shares`, or `len(shares)` for the default variant."""
    hashes = PackedStrings.from_list([f"{list_name} {user_id}".encode() for user_id in user_ids]).compute_hashes()
    points = (hashes >> np.uint64(11)) / (1 << 53)
    variant_indices = np.full(len(user_ids), len(shares))
    claimed_shares = [0.0, 0.0]
    for index, share in enumerate(shares):
        claimed_shares[index % 2] += share
        distances = 1 - points if index % 2 else points
        variant_indices[(variant_indices == len(shares)) & (distances <= claimed_shares[index % 2])] = index
    return variant_indices
