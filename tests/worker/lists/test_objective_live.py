"""Event types on the stream, with in-process workers on a real Redis."""

import random

import pytest

from tests.support.funnel import SHOP_SETTINGS, generate_shop, train_shop
from tests.support.in_process_worker import InProcessWorker, run_until_idle
from warmstart.cli import redis_export
from warmstart.cli.configuration import load_settings_with_overrides
from warmstart.ranking.model import versions
from warmstart.schemas.lists import get_item_key, get_popular_key, get_user_key
from warmstart.schemas.objective import get_retraining_settings
from warmstart.store import list_codec


class Shop:
    """An in-process worker that serves the model in `directory`."""

    def __init__(self, directory, changelog, **settings):
        self.settings = load_settings_with_overrides({"model": str(directory), **settings}, None)
        self.model = versions.load_model(directory)
        self.worker = InProcessWorker(self.settings, self.model, changelog)
        self._offset = 0

    def send(self, *events):
        self.worker.apply_events(list(enumerate(events, self._offset)))
        self._offset += len(events)
        run_until_idle([self.worker], random.Random(0))

    def read_list(self, key):
        return list_codec.decode_list(self.worker.client.get_many([key])[0])

    def read_user_list(self, user_id):
        return self.read_list(get_user_key(self.settings.prefix, user_id, "items")).items

    def read_popular_list(self):
        return self.read_list(get_popular_key(self.settings.prefix, "items")).items


def make_event(user_id, item_id, event_type, **fields):
    return {"user_id": user_id, "item_id": item_id, "event_type": event_type, **fields}


@pytest.fixture(scope="module")
def model_directories(tmp_path_factory):
    """The directories of a model with types and of one without."""
    events = generate_shop(user_count=40)
    directories = {name: tmp_path_factory.mktemp(name) for name in ("typed", "untyped")}
    train_shop(events).save(directories["typed"])
    train_shop(events.drop("event_type"), objective=None, event_types={}).save(directories["untyped"])
    return directories


@pytest.fixture(params=["typed", "untyped"])
def shop(request, model_directories, changelog, redis_url, prefix):
    """A worker whose types come from the model, or have been added to the settings since."""
    added_settings = SHOP_SETTINGS if request.param == "untyped" else {}
    return Shop(model_directories[request.param], changelog, redis=redis_url, prefix=prefix, **added_settings)


def test_cart_leads_the_list_until_it_is_removed_or_bought(shop):
    shop.send(make_event("ana", "tea-1", "cart"), make_event("ana", "tool-1", "cart"))
    assert set(shop.read_user_list("ana")[:2]) == {"tea-1", "tool-1"}
    shop.send(make_event("ana", "tea-1", "purchase"))
    shop.send(*(make_event("ana", item_id, "cart", op="delete") for item_id in ("tea-1", "tool-1")))
    item_ids = shop.read_user_list("ana")
    assert "tea-1" not in item_ids
    assert "tool-1" not in item_ids[:5]


def test_popular_list_follows_live_conversions(shop):
    views = [make_event(f"viewer-{number}", "tea-1", "view") for number in range(150)]
    purchases = [make_event(f"buyer-{number}", "tea-2", "purchase") for number in range(30)]
    shop.send(*views, *purchases)
    assert shop.read_popular_list()[0] == "tea-2"
    shop.send(*(make_event(f"viewer-{number}", "tea-1", "purchase") for number in range(100)))
    assert shop.read_popular_list()[0] == "tea-1"


def test_bought_together_follows_orders_removals_and_erasures(shop):
    def read_complements():
        return shop.read_list(get_item_key(shop.settings.prefix, "tea-1")).bought_together

    def make_order_line(user_id, item_id):
        return make_event(user_id, item_id, "purchase", order_id=f"order-of-{user_id}")

    shop.send(make_order_line("ana", "tea-1"), make_order_line("ana", "tool-1"), make_event("bo", "tool-1", "cart"))
    shop.send(make_order_line("bo", "tea-1"))
    assert "tool-1" not in read_complements()
    shop.send(make_order_line("bo", "tool-1"))
    assert read_complements()[0] == "tool-1"
    shop.send({"op": "patch", "item_id": "tool-1", "available": False})
    assert "tool-1" not in read_complements()
    shop.send({"op": "patch", "item_id": "tool-1", "available": True})
    assert read_complements()[0] == "tool-1"
    shop.send({"op": "forget", "user_id": "bo"})
    assert "tool-1" not in read_complements()


def test_retraining_reads_types_and_orders_from_redis(shop):
    shop.send(make_event("ana", "tea-1", "view"), make_event("ana", "tea-2", "purchase", order_id="o1"))
    training = get_retraining_settings(shop.model.description.training, shop.settings)
    dataset = redis_export.read_dataset(shop.worker.client, shop.model, training)
    assert [dataset.type_names[index] for index in dataset.events.types] == ["view", "purchase"]
    assert (dataset.events.orders != 0).tolist() == [False, True]
