"""The state of one streamed item, as a record whose merge is commutative and idempotent.

Each part carries the stamp of the event that set it, and the later stamp wins. A full record or a
deletion overrides earlier patches. The domain and the block are separate, and survive both.
`ItemRecord` is stored as JSON, by field name.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from warmstart.schemas.attributes import Attribute
from warmstart.schemas.decoding import ItemUpdate
from warmstart.schemas.events import EXISTS, NO_ATTRIBUTES, Item, ItemChange, Patch

IN_MODEL = -1  # replaces the arrival time of an item that the model already has


class EventStamp(NamedTuple):
    """Orders events by event time, then by Kafka timestamp, partition and offset."""

    time_ms: int
    record_time_ms: int
    partition: int  # a key of the topic and partition, or the partition's number in format 1 and 2
    offset: int


_MIN_STAMP = EventStamp(0, 0, 0, 0)


class StampedValue(NamedTuple):
    stamp: EventStamp
    value: Attribute | None


class TimeCorrection(NamedTuple):
    """The offset of an event whose producer's clock was wrong, and its corrected time."""

    offset: int
    time_ms: int


class ItemRecord(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    item_id: str
    replaced: EventStamp | None = None  # the stamp of the latest full record or deletion
    item: Item | None = None  # that record, without its domain
    domain: StampedValue | None = None
    blocked: StampedValue | None = None
    fields: dict[str, StampedValue] = {}  # patched since `replaced`
    attributes: dict[str, StampedValue] = {}
    arrived: int | None = None  # when it first arrived, or IN_MODEL
    redated: dict[str, TimeCorrection] = {}  # the latest correction in each partition
    removals: tuple[EventStamp, ...] = ()  # in each partition, the latest deletion or block without a timestamp

    def to_change(self) -> ItemChange:
        """Return the net effect of this record, without its stamps."""
        blocked = bool(self.blocked and self.blocked.value)
        arrived_at_ms = None if self.arrived == IN_MODEL else self.arrived
        if self.is_deleted():
            return ItemChange(self.item_id, None, True, blocked, arrived_at_ms)
        fields = _strip_stamps(self.fields) | ({"domain": self.domain.value} if self.domain else {})
        patch = Patch(fields, _strip_stamps(self.attributes))
        if self.item:
            return ItemChange(self.item_id, patch.apply_to(self.item), False, blocked, arrived_at_ms)
        return ItemChange(self.item_id, None, False, blocked, arrived_at_ms, patch if any(patch) else None)

    def get_explicit_domain(self) -> str:
        """Return the record's domain, or "" if the item is deleted or keeps its domain from the model."""
        return str(self.domain.value) if self.domain and not self.is_deleted() else ""

    def is_deleted(self) -> bool:
        return bool(self.replaced) and not self.item and EXISTS not in self.fields


class ReceivedItemEvent(NamedTuple):
    """An item event, with where and when it was read."""

    update: ItemUpdate
    stamp: EventStamp
    partition_name: str
    read_at_ms: int
    in_model: bool
    default_domain: str  # the item's domain in the model, or else the default domain
    uses_producer_clock: bool = True
    is_ordered_by_log: bool = False  # it has no timestamp of its own, and is at its original offset


encode_record = msgspec.json.Encoder(order="deterministic").encode
decode_record = msgspec.json.Decoder(ItemRecord).decode


def apply_event(record: ItemRecord, event: ReceivedItemEvent) -> ItemRecord:
    """Return `record` with `event` applied. Applying the event again, at any later time, changes nothing.

    An event from a fast clock is dated at its first read, and later events in its partition no earlier.
    A deletion or block without a timestamp overrides the earlier events in its partition, and loses to the
    later ones that have none.
    """
    stamp = event.stamp
    last_correction = record.redated.get(event.partition_name)
    if last_correction and stamp.offset <= last_correction.offset:
        return record
    min_time_ms = last_correction.time_ms if last_correction else 0
    corrections = {}
    if stamp.time_ms > event.read_at_ms:
        time_ms = max(event.read_at_ms, min_time_ms)
        stamp = stamp._replace(time_ms=time_ms, record_time_ms=time_ms)
        corrections = {event.partition_name: TimeCorrection(stamp.offset, time_ms)}
    elif event.uses_producer_clock and stamp.time_ms < min_time_ms:
        stamp = stamp._replace(time_ms=min_time_ms, record_time_ms=min_time_ms)
    is_removal = event.is_ordered_by_log and event.update.op in ("delete", "block")
    if event.is_ordered_by_log:
        stamp = _order_after(stamp, _list_stamps(record) if is_removal else record.removals)
    event_record = _build_event_record(record, event, stamp)
    return merge_records(record, replace(event_record, redated=corrections, removals=(stamp,) if is_removal else ()))


def merge_records(first: ItemRecord, second: ItemRecord) -> ItemRecord:
    """Merge two records of the same item. The result does not depend on their order."""
    latest_replacement = max(first, second, key=lambda candidate: (candidate.replaced or (), candidate.item is None))
    min_stamp = latest_replacement.replaced or _MIN_STAMP
    fields = _merge_stamped_values(first.fields, second.fields, min_stamp)
    cleared_stamp = fields[NO_ATTRIBUTES].stamp if NO_ATTRIBUTES in fields else min_stamp
    arrival_times = [candidate.arrived for candidate in (first, second) if candidate.arrived is not None]
    corrections = first.redated | {
        name: max(candidate, first.redated.get(name, candidate)) for name, candidate in second.redated.items()
    }
    return ItemRecord(
        item_id=first.item_id,
        replaced=latest_replacement.replaced,
        item=latest_replacement.item,
        domain=_select_later(first.domain, second.domain),
        blocked=_select_later(first.blocked, second.blocked),
        fields=fields,
        attributes=_merge_stamped_values(first.attributes, second.attributes, cleared_stamp),
        arrived=min(arrival_times, key=lambda time: (time == IN_MODEL, time), default=None),
        redated=corrections,
        removals=tuple(sorted({stamp.partition: stamp for stamp in sorted(first.removals + second.removals)}.values())),
    )


def _order_after(stamp: EventStamp, other_stamps: Iterable[EventStamp]) -> EventStamp:
    """Return `stamp`, with its times raised to those of `other_stamps` that precede it in its partition."""
    for other in other_stamps:
        if other.partition == stamp.partition and other.offset < stamp.offset:
            stamp = max(stamp, other._replace(offset=stamp.offset))
    return stamp


def _list_stamps(record: ItemRecord) -> list[EventStamp]:
    """Return the stamp of every event that still has an effect on `record`, apart from its domain."""
    parts = filter(None, (record.blocked, *record.fields.values(), *record.attributes.values()))
    return [record.replaced or _MIN_STAMP, *record.removals, *(part.stamp for part in parts)]


def _build_event_record(record: ItemRecord, event: ReceivedItemEvent, stamp: EventStamp) -> ItemRecord:
    """Return the record that represents `event` alone, dated by `stamp`."""
    update = event.update
    event_record = ItemRecord(update.item_id, arrived=IN_MODEL if event.in_model else None)
    if update.op in ("block", "unblock"):
        return replace(event_record, blocked=StampedValue(stamp, update.op == "block"))
    if update.op == "delete":
        return replace(event_record, replaced=stamp)
    if update.item:
        domain: Attribute | None = update.item.domain
        event_record = replace(event_record, replaced=stamp, item=replace(update.item, domain=""))
    elif update.patch:
        fields = dict(update.patch.fields)
        domain = fields.pop("domain", None)
        event_record = replace(
            event_record, fields=_stamp_values(fields, stamp), attributes=_stamp_values(update.patch.attributes, stamp)
        )
    if domain:
        event_record = replace(event_record, domain=StampedValue(stamp, domain))
    if event_record.item or EXISTS in event_record.fields:
        if not domain and not record.domain:
            event_record = replace(event_record, domain=StampedValue(_MIN_STAMP, event.default_domain))
        if not event.in_model and record.arrived != IN_MODEL:
            event_record = replace(event_record, arrived=min(event.stamp.record_time_ms, event.read_at_ms))
    return event_record


def _select_later(first: StampedValue | None, second: StampedValue | None) -> StampedValue | None:
    if first and second:
        return max(first, second, key=lambda candidate: (candidate.stamp, repr(candidate.value)))
    return first or second


def _merge_stamped_values(
    first: Mapping[str, StampedValue], second: Mapping[str, StampedValue], min_stamp: EventStamp
) -> dict[str, StampedValue]:
    latest = ((name, _select_later(first.get(name), second.get(name))) for name in sorted(first.keys() | second.keys()))
    return {name: stamped_value for name, stamped_value in latest if stamped_value and stamped_value.stamp >= min_stamp}


def _stamp_values(values: Mapping[str, Attribute | None], stamp: EventStamp) -> dict[str, StampedValue]:
    return {name: StampedValue(stamp, value) for name, value in values.items()}


def _strip_stamps(parts: Mapping[str, StampedValue]) -> dict[str, Attribute | None]:
    return {name: stamped_value.value for name, stamped_value in parts.items()}
