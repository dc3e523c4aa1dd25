"""A record's position in the Kafka log as one integer, and the rule for what a withdrawal covers.

    20 bits  the partition key: a hash of the topic's name and id, plus the partition number
    40 bits  the offset
     2 bits  the ordering: BY_TIMESTAMP, BY_OFFSET or BY_ROW

The position of an entry from format 1 or 2 is NO_POSITION. Such an entry is ordered by its time alone.
"""

import zlib
from typing import Any

from warmstart.common.kernels import kernel

NO_POSITION = 0
BY_TIMESTAMP = 1  # the event has its own timestamp
BY_OFFSET = 2  # it has none
BY_ROW = 3  # a database row or its deletion, whose changes are all in one partition

OFFSET_SHIFT = 2
_ORDERING_MASK = (1 << OFFSET_SHIFT) - 1
_OFFSET_MASK = (1 << 40) - 1
PARTITION_SHIFT = 42
_PARTITION_MASK = (1 << 20) - 1


def compute_partition_key(unique_topic_name: str, partition: int) -> int:
    """Return a 20-bit key that tells a partition from those of other topics, including a recreated one."""
    return zlib.crc32(unique_topic_name.encode()) + partition & _PARTITION_MASK


def get_base_position(partition_key: int) -> int:
    """Return the number to which `offset << OFFSET_SHIFT` and an ordering are added to make a position."""
    return partition_key << PARTITION_SHIFT


def follows_in_log(position: int, other_position: int) -> bool:
    """Return whether both positions are BY_OFFSET and in one partition, and `position` is the later."""
    is_same_partition = position >> PARTITION_SHIFT == other_position >> PARTITION_SHIFT
    is_by_offset = get_ordering(position) == get_ordering(other_position) == BY_OFFSET
    return is_same_partition and is_by_offset and position > other_position


def get_ordering(position: int) -> int:
    return position & _ORDERING_MASK


@kernel(inline="always")
def get_partition_key(position: int) -> int:
    return position >> PARTITION_SHIFT


@kernel(inline="always")
def get_offset(position: int) -> int:
    return position >> OFFSET_SHIFT & _OFFSET_MASK


@kernel(inline="always")
def is_ordered_by_log(position: Any) -> Any:
    """Return whether the ordering of `position` is BY_OFFSET or BY_ROW. Also accepts an array."""
    return position & _ORDERING_MASK > BY_TIMESTAMP


@kernel(inline="always")
def get_tie_keys(position: int) -> tuple[int, int]:
    """Return (group, precedence) for entries with equal times. Only entries of one group replace each other.

    Events with their own timestamp are one group, in which the first copy has precedence, so that a repeat
    changes nothing. The others are grouped by partition, and the last has precedence.
    """
    if is_ordered_by_log(position):
        return position & ~(_OFFSET_MASK << OFFSET_SHIFT), get_offset(position)
    return 0, -position


@kernel(inline="always")
def get_row_version(position: int) -> int:
    """Return the offset of a BY_ROW position, and else 0. Of a row's versions with equal times, the last is kept."""
    return get_offset(position) * (position & _ORDERING_MASK == BY_ROW)


@kernel(inline="always")
def is_withdrawn(time_ms: int, position: int, deletion_time_ms: int, deletion_position: int) -> bool:
    """Return whether a deletion covers an entry of the same user and item.

    A deletion without its own timestamp covers every earlier record of its partition, and no later one
    that is ordered by the log. A row's deletion covers no row of another partition. Otherwise times decide.
    """
    if is_ordered_by_log(deletion_position) and position != NO_POSITION:
        if get_partition_key(position) == get_partition_key(deletion_position):
            if get_offset(position) < get_offset(deletion_position):
                return True
            if is_ordered_by_log(position):
                return False
        elif position & deletion_position & _ORDERING_MASK == BY_ROW:
            return False
    return time_ms <= deletion_time_ms
