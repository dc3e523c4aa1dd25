"""Names of the private per-user keys."""

from collections.abc import Sequence


def get_private_user_keys(prefix: str, user_ids: Sequence[str], suffix: str) -> list[str]:
    """Return a key in each user's hash slot that a reader's ACL cannot match. `suffix` starts with #.

    A reader may be granted `{user:*}:*`. An id that contains `}:` would match that pattern with any
    suffix, so its key gets a different prefix.
    """
    key_prefix = f"{prefix}:{{user:"
    private_prefix = f"{prefix}:private:{{user:"
    key_suffix = f"}}{suffix}"
    return [f"{private_prefix if '}:' in user_id else key_prefix}{user_id}{key_suffix}" for user_id in user_ids]
