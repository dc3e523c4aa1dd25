"""Item records in the changelog, tested through the item processor in process."""

import logging

import hiredis
import msgspec
import pytest
from aiokafka import ConsumerRecord, TopicPartition
from confluent_kafka import Consumer
from confluent_kafka import TopicPartition as AssignedPartition

from tests.support import topic_admin
from tests.support.changelog import open_changelog
from tests.support.in_process_worker import START_TIME_MS, InProcessWorker
from tests.support.stack import wait_until
from warmstart.common.errors import UserError
from warmstart.demo.servers import MockBroker
from warmstart.ranking.model import versions
from warmstart.schemas.settings import Settings
from warmstart.schemas.times import DAY_MS
from warmstart.store.catalogue import catalogue_store
from warmstart.store.redis.client import MAX_COMMAND_ARGUMENTS
from warmstart.worker.kafka import topics
from warmstart.worker.kafka.checkpoint import Checkpoint, PartitionOffsets
from warmstart.worker.kafka.dead_letters import DeadLetter
from warmstart.worker.recovery.catalogue_records import ItemRecords
from warmstart.worker.recovery.restorer import Restorer
from warmstart.worker.snapshot import snapshot_loader


@pytest.fixture
def create_worker(kafka, redis_url, prefix, model_directory):
    def create(kafka=kafka, **settings):
        config = Settings(kafka=kafka, redis=redis_url, prefix=prefix, model=str(model_directory), **settings)
        changelog = open_changelog(kafka, prefix)
        worker = InProcessWorker(config, versions.load_model(model_directory), changelog)
        worker.restorer = Restorer(config, worker.holder, changelog)
        return worker

    return create


def test_stale_record_written_last_does_not_undo_deletion(create_worker):
    worker = create_worker()
    worker.apply_events([(0, {"item_id": "a", "title": "First"})])
    [[stale_record]] = catalogue_store.iter_encoded_records(worker.client)
    worker.apply_events([(1, {"op": "delete", "item_id": "a"})])
    worker.changelog.write_records("item", [stale_record])
    worker.client.delete_many([worker.client.get_shared_key("catalogue"), worker.client.get_shared_key("changes")])
    worker.restorer.restore_catalogue()
    assert catalogue_store.read_item_changes(worker.client, ["a"])[0].deleted


def test_full_restore_is_logged_and_routine_catch_up_is_not(create_worker, caplog):
    caplog.set_level(logging.INFO, "warmstart.worker.recovery")
    worker = create_worker()
    worker.apply_events([(0, {"item_id": "a", "title": "First"})])
    worker.restorer.restore_catalogue()
    assert "Restoring catalogue state from the changelog" in caplog.text
    assert "Restored catalogue state from" in caplog.text

    caplog.clear()
    worker.apply_events([(1, {"item_id": "b", "title": "Second"})])
    worker.restorer.restore_catalogue()
    assert "catalogue state" not in caplog.text


def test_items_and_attributes_over_their_limits_are_dead_lettered(create_worker):
    worker = create_worker(max_items=2)
    max_attributes = dict.fromkeys(map(str, range(100)), 1)
    events = [
        *({"item_id": name, "title": "New"} for name in "abc"),
        {"op": "patch", "item_id": "b1", "attributes": max_attributes},
        {"op": "patch", "item_id": "b1", "attributes": {"one more": 1}},
        {"op": "patch", "item_id": "b1", "attributes": {"0": None, "in its place": 1}},
    ]
    values = enumerate(map(msgspec.json.encode, events))
    records = [ConsumerRecord("t", 0, n, START_TIME_MS + n, 0, None, value, None, 0, 0, ()) for n, value in values]
    applied = worker.items_agent.apply_batch(worker.items_agent.decode_batch(records))
    assert {dead_letter.offset: dead_letter.reason for dead_letter in applied.dead_letters} == {
        2: "it would pass the setting max_items (2)",
        4: "it would give the item more than 100 attributes",
    }


def test_changelog_with_delete_cleanup_policy_is_rejected(real_kafka, create_worker):
    worker = create_worker()
    topic_admin.configure_topic(worker.settings, "changelog", cleanup_policy="compact,delete")
    with pytest.raises(UserError, match=r"Set cleanup\.policy=compact"):
        worker.restorer.restore_catalogue()


def test_compaction_lag_is_set_on_new_changelog_and_lowered_on_existing_one(real_kafka, prefix):
    settings = Settings(kafka=real_kafka, prefix=prefix)
    topic = settings.changelog_topic

    def get_lag_ms():
        return int(topics.get_topic_configs(settings, [topic]).get(topic, {}).get("max.compaction.lag.ms", 0))

    topics.ensure_topics(settings, only=[topic])
    assert wait_until(get_lag_ms, "the topic to be created") == 7 * DAY_MS
    for initial_lag_ms, expected_lag_ms in ((2**63 - 1, 7 * DAY_MS), (DAY_MS, DAY_MS)):
        topic_admin.configure_topic(settings, "changelog", max_compaction_lag_ms=initial_lag_ms)
        topics.limit_compaction_lag(settings)
        wait_until(lambda expected=expected_lag_ms: get_lag_ms() == expected, "the compaction lag to apply", 30)


def test_idle_changelog_receives_a_record_that_can_close_its_segment(create_worker):
    worker = create_worker()
    for _ in range(2):
        worker.restorer.run_step()
    assert sum(worker.changelog.metadata.get_end_offsets(worker.changelog.describe_topic())) == 1


def test_replayed_dead_letters_are_not_written_again_after_data_loss(create_worker, monkeypatch):
    worker = create_worker()
    written_offsets = []
    monkeypatch.setattr(
        worker.changelog.producer,
        "send_dead_letters",
        lambda dead_letters: written_offsets.extend(dead_letter.offset for dead_letter in dead_letters),
    )

    def reject_offsets(*offsets, timestamp_ms=START_TIME_MS, is_transient=False):
        dead_letters = [
            DeadLetter("bad", "t", 0, offset, timestamp_ms, None, b"", is_transient=is_transient) for offset in offsets
        ]
        worker.restorer.dead_letter_records.send_dead_letters(dead_letters)

    reject_offsets(3, 5)
    reject_offsets(8)
    worker.client.delete_many([worker.client.get_shared_key("dead_letter_watermarks")])
    worker.restorer.restore_catalogue()
    reject_offsets(3)
    reject_offsets(5, 8, 9)
    assert written_offsets == [3, 5, 8, 9]
    reject_offsets(4, is_transient=True)  # accepted by the first reading, and now over a limit
    reject_offsets(5, timestamp_ms=START_TIME_MS + 1)  # another record, after the log was truncated
    assert written_offsets[4:] == [4, 5]


def read_log(changelog):
    """Return every (key, value) in the changelog, with tombstones."""
    end_offsets = changelog.metadata.get_end_offsets(changelog.describe_topic())
    consumer = Consumer({"bootstrap.servers": changelog._settings.kafka, "group.id": "test", "fetch.wait.max.ms": 10})
    consumer.assign([AssignedPartition(changelog.topic_name, n, 0) for n in range(len(end_offsets))])
    messages = consumer.consume(sum(end_offsets), 30)
    consumer.close()
    return [(message.key(), message.value()) for message in messages]


def test_patch_does_not_log_item_text_and_compacted_log_restores_the_record(create_worker):
    worker = create_worker()
    patches = [{"op": "patch", "item_id": "a", "attributes": {"price": price}} for price in range(10)]
    item = {"item_id": "a", "title": "Lamp", "description": "brass " * 1000}
    events = [item, *patches, {"op": "block", "item_id": "a"}, item | {"title": "Desk lamp"}, *patches]
    for offset, event in enumerate(events):
        worker.apply_events([(offset, event)])
    records = read_log(worker.changelog)
    assert sum(b"brass" in value for _, value in records if value) == 2
    compacted_values = list(filter(None, dict(records).values()))
    assert len(compacted_values) == 2
    expected = list(catalogue_store.iter_encoded_records(worker.client))
    for values in (compacted_values, compacted_values[::-1]):
        worker.client.delete_many([worker.client.get_shared_key("catalogue")])
        for value in values:
            ItemRecords(worker.client, worker.changelog).restore_records([value])
        assert list(catalogue_store.iter_encoded_records(worker.client)) == expected


def test_deleted_items_do_not_count_toward_max_items(create_worker):
    worker = create_worker(max_items=2)
    for offset, item_id in enumerate("abcde"):
        worker.apply_events([(2 * offset, {"item_id": item_id, "title": "New"})])
        worker.apply_events([(2 * offset + 1, {"item_id": item_id, "op": "delete"})])
    worker.client.delete_many([worker.client.get_shared_key("deleted")])  # as in format 2
    worker.restorer.restore_catalogue()
    worker.apply_events([(20 + n, {"item_id": item_id, "title": "Again"}) for n, item_id in enumerate("afb")])
    changes = catalogue_store.read_item_changes(worker.client, list("afb"))
    assert [bool(change.item) for change in changes] == [True, True, False]


def test_deleted_items_free_their_features_and_then_their_rows(create_worker, monkeypatch):
    worker = create_worker()
    item_count = 2 * worker.holder.snapshot.catalogue.size
    worker.apply_events([(n, {"item_id": f"x{n}", "title": f"Lamp {n}"}) for n in range(item_count)])
    worker.loader.run_step()
    worker.apply_events([(item_count + n, {"item_id": f"x{n}", "op": "delete"}) for n in range(3, item_count)])
    worker.loader.run_step()
    assert [len(block.rows) for block in worker.holder.snapshot.ranker.content.store.blocks] == [3]
    monkeypatch.setattr(snapshot_loader, "_MAX_DELETED_ROWS", 10)
    worker.loader.run_step()
    assert worker.holder.snapshot.catalogue.size == item_count // 2 + 3


@pytest.mark.parametrize("detected_by", ["restart", "end offset", "write"])
def test_truncated_changelog_is_refilled_from_redis(create_worker, tmp_path, caplog, detected_by):
    # Mock brokers have no topic ids, so a second one is the same log without its records.
    with MockBroker(tmp_path) as old_leader, MockBroker(tmp_path) as new_leader:
        worker = create_worker(old_leader.address)
        worker.restorer.restore()
        worker.apply_events([(n, {"item_id": f"old{n}", "title": "Lamp"}) for n in range(20)])
        restarted_worker = create_worker(new_leader.address)
        if detected_by == "restart":
            worker.restorer.restore()
            worker = restarted_worker
        else:  # the followers' offsets in Redis are still 0
            for name in ("producer", "metadata", "_settings"):
                setattr(worker.changelog, name, getattr(restarted_worker.changelog, name))
        if detected_by == "write":
            worker.apply_events([(100 + n, {"item_id": f"new{n}", "title": "Desk"}) for n in range(100)])
        for _ in range(2):
            worker.restorer.restore()
        assert caplog.text.count("Kafka has truncated") == 1
        logged_ids = {msgspec.json.decode(value)["item_id"] for _, value in read_log(worker.changelog)}
        assert logged_ids >= {f"old{n}" for n in range(20)}


def test_truncated_event_partition_is_reported_and_read_from_its_start(create_worker, caplog):
    worker = create_worker()
    checkpoint = Checkpoint(worker.client, worker.changelog.metadata, worker.restorer)
    partition = TopicPartition("t", 0)
    checkpoint.resume({partition: PartitionOffsets(0, None, 50)})
    checkpoint.save_offsets({partition: 50}, {partition: 50})
    assert checkpoint.resume({partition: PartitionOffsets(0, 20, 30)}) == {partition: 0}
    assert "Kafka has truncated t:0 from offset 50 to 30" in caplog.text


def test_no_redis_command_exceeds_the_argument_limit_in_large_batches_or_a_rebuild(create_worker, monkeypatch):
    argument_counts = []
    pack_command = hiredis.pack_command
    monkeypatch.setattr(
        hiredis, "pack_command", lambda parts: argument_counts.append(len(parts)) or pack_command(parts)
    )
    worker = create_worker()
    user_ids = [f"u{n}" for n in range(MAX_COMMAND_ARGUMENTS + 1)]
    worker.apply_events([(n, {"op": "block", "item_id": f"x{n}"}) for n in range(1000)])
    worker.apply_events([(n, {"op": "forget", "user_id": user_id}) for n, user_id in enumerate(user_ids)])
    worker.apply_events([(5000 + n, {"user_id": user_id, "item_id": "b1"}) for n, user_id in enumerate(user_ids)])
    worker.client.delete_many([worker.client.get_shared_key("catalogue")])
    worker.restorer.restore()
    assert catalogue_store.read_item_changes(worker.client, ["x999"])[0].blocked
    assert 3000 < max(argument_counts) <= MAX_COMMAND_ARGUMENTS
