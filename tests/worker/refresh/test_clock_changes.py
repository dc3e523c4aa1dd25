"""Lists that change with the clock or with `[item_lists]`, with an in-process worker on a real Redis."""

import random
import time

import msgspec
import pytest

from tests.support.in_process_worker import InProcessWorker, run_until_idle
from warmstart.schemas.lists import get_item_key, get_popular_key, get_user_key
from warmstart.schemas.settings import Settings
from warmstart.schemas.times import DAY_MS, MINUTE_MS, format_time, get_current_time_ms
from warmstart.store import list_codec
from warmstart.store.coordination import shared_state
from warmstart.worker.api.rules import build_rules
from warmstart.worker.api.schema import RelatedQuery
from warmstart.worker.scheduler import WorkKind


class Site:
    def __init__(self, settings, model, changelog):
        self.worker = InProcessWorker(settings, model, changelog)
        self.prefix = settings.prefix
        self._next_offset = 0
        self.apply_events({"user_id": "ana", "item_id": "b1", "timestamp": "2001-01-01"})

    def apply_events(self, *events):
        """Apply `events`, and return the kinds of work that bring the lists up to date."""
        self.worker.apply_events(list(enumerate(events, self._next_offset)))
        self._next_offset += len(events)
        return run_until_idle([self.worker], random.Random(0))

    def advance_clock(self, time_ms):
        """Make the worker's next wake-up, which must be at `time_ms`, happen now. Return the resulting work."""
        assert self.worker.holder.snapshot.next_change_ms == time_ms
        client = self.worker.client
        client.execute("HSET", client.get_shared_key("state"), "clock", time_ms)
        client.execute_script(f"{shared_state.LUA_PRELUDE} advance_version()", [client.get_shared_key("state")])
        self.worker.loader.run_step()
        return self.apply_events()

    def read_items(self, key):
        return list_codec.decode_list(self.worker.client.get_many([key])[0]).items

    def read_user_items(self):
        return self.read_items(get_user_key(self.prefix, "ana", "books"))


@pytest.fixture
def start_site(redis_url, prefix, model_directory, model, changelog):
    required = {"redis": redis_url, "prefix": prefix, "model": str(model_directory)}
    return lambda **settings: Site(msgspec.convert(required | settings, Settings), model, changelog)


def test_expired_item_leaves_all_lists_through_the_removal_scan(start_site):
    site = start_site()
    keys = [get_user_key(site.prefix, "ana", "books"), get_item_key(site.prefix, "b1")]
    expiring_id = next(item_id for item_id in site.read_items(keys[0]) if item_id in site.read_items(keys[1]))
    expiry_ms = get_current_time_ms() + DAY_MS
    assert not site.apply_events({"item_id": expiring_id, "op": "patch", "expires_at": expiry_ms}) - {
        WorkKind.POPULAR_LISTS
    }
    assert WorkKind.REMOVALS in site.advance_clock(expiry_ms)
    for key in [*keys, get_popular_key(site.prefix, "books")]:
        assert expiring_id not in site.read_items(key)
    site.apply_events({"item_id": expiring_id, "op": "patch", "expires_at": None})
    assert expiring_id in site.read_user_items()


def test_worker_advances_the_clock_when_a_pin_starts(start_site):
    start_ms = get_current_time_ms() + 300
    site = start_site(lists={"books": {"pin": [{"item_id": "b1", "from": start_ms}]}})
    time.sleep(max(start_ms - get_current_time_ms() + 5, 0) / 1000)
    site.worker.loader.run_step()
    site.apply_events()
    assert site.read_user_items()[0] == "b1"


def test_pins_and_boosts_are_active_only_on_schedule(start_site):
    start_ms, end_ms = (get_current_time_ms() + days * DAY_MS for days in (1, 2))
    period = {"from": format_time(start_ms), "until": format_time(end_ms)}
    boosts = [{"filter": {"offer": True}, "by": 1000} | period]
    site = start_site(lists={"books": {"pin": [{"item_id": "b1"} | period], "boost": boosts}}, attributes=["offer"])
    unscheduled = site.read_user_items()
    site.apply_events({"item_id": unscheduled[-1], "op": "patch", "attributes": {"offer": True}})
    assert site.read_user_items() == unscheduled
    site.advance_clock(start_ms)
    assert site.read_user_items()[:2] == ["b1", unscheduled[-1]]
    assert WorkKind.REMOVALS in site.advance_clock(end_ms)
    assert site.read_user_items() == unscheduled


def test_now_is_rounded_to_a_minute_and_rewrites_lists_only_when_an_item_crosses_it(start_site):
    rules = {"filter": {"starts": {"$gte": {"$now": "-1d"}}}}
    site = start_site(lists={"books": rules}, item_lists=rules, attributes=["starts"])
    minute_ms = get_current_time_ms() // MINUTE_MS * MINUTE_MS
    start_times = {"b2": minute_ms - 2 * DAY_MS, "b3": minute_ms + 1500, "b4": minute_ms + DAY_MS}
    site.apply_events(
        *(
            {"item_id": item_id, "op": "patch", "attributes": {"starts": format_time(time_ms)}}
            for item_id, time_ms in start_times.items()
        )
    )
    item_key = get_item_key(site.prefix, "b1")
    assert sorted(site.read_user_items()) == ["b3", "b4"] == sorted(site.read_items(item_key))
    assert WorkKind.REMOVALS in site.advance_clock(minute_ms + DAY_MS + MINUTE_MS)
    assert site.read_user_items() == ["b4"] == site.read_items(item_key)


def test_item_lists_follow_a_patch_of_the_attribute_that_they_read(start_site):
    site = start_site(item_lists={"filter": {"city": {"$item": "city"}}}, attributes=["city"])
    cities = {"b1": "oslo", "b2": "oslo", "b3": "lima"}
    site.apply_events(
        *({"item_id": item_id, "op": "patch", "attributes": {"city": city}} for item_id, city in cities.items())
    )
    assert site.read_items(get_item_key(site.prefix, "b1")) == ["b2"]
    rules = build_rules(snapshot := site.worker.holder.snapshot, RelatedQuery(item="b1"), ("books",))
    requested_rows = snapshot.pipeline.rank_related(snapshot.catalogue.ids.get_rows(["b1"])[0], rules, 10).items
    assert snapshot.catalogue.ids.get_ids(requested_rows[requested_rows >= 0]) == ["b2"]
    site.apply_events({"item_id": "b1", "op": "patch", "attributes": {"city": "lima"}})
    assert [site.read_items(get_item_key(site.prefix, item_id)) for item_id in cities] == [["b3"], [], ["b1"]]


def test_patched_group_takes_effect_in_stored_lists(start_site):
    site = start_site()
    first, second, third = site.read_user_items()[:3]
    group_ids = {"b1": 1, first: 1, second: 2, third: 2}
    site.apply_events(
        *({"item_id": item_id, "op": "patch", "group_id": group_id} for item_id, group_id in group_ids.items())
    )
    for item_ids in (site.read_user_items(), site.read_items(get_item_key(site.prefix, "b1"))):
        assert not {"b1", first} & {*item_ids} and len({second, third} & {*item_ids}) == 1
