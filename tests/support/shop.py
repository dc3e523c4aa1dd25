"""A small shop whose products come in sizes. Item ids have the form `chess3-m`, with the group `chess3`."""

from functools import cache

import numpy as np

from tests.support.models import TOPICS, make_dataset, make_model
from warmstart.schemas.events import Item

SIZES = ("s", "m", "l")
PRODUCTS_PER_TOPIC = 8


def make_variant(topic, number, size, **fields):
    attributes = {"size": size, "brand": f"brand{number % 3}", "city": f"city{number % 2}", "price": 10.0 + number}
    defaults = {"title": f"{topic} set {number}", "categories": (topic,), "group_id": f"{topic}{number}"}
    return Item(f"{topic}{number}-{size}", "shop", **defaults | {"attributes": attributes} | fields)


def make_shop_dataset():
    """Return a dataset in which each user buys three products of one topic, mostly low-numbered and in size m."""
    rng = np.random.default_rng(0)
    items = [make_variant(topic, n, size) for topic in TOPICS for n in range(PRODUCTS_PER_TOPIC) for size in SIZES]
    weights = 1 / np.arange(2, PRODUCTS_PER_TOPIC + 2)
    ratings = [
        (user, f"{TOPICS[user % len(TOPICS)]}{n}-{rng.choice(SIZES, p=[0.15, 0.7, 0.15])}", 5)
        for user in range(400)
        for n in rng.choice(PRODUCTS_PER_TOPIC, 3, replace=False, p=weights / weights.sum())
    ]
    return make_dataset(items, [ratings[n] for n in rng.permutation(len(ratings))])


@cache
def get_shop_model():
    return make_model(make_shop_dataset())


def get_group_ids(item_ids):
    return [item_id.partition("-")[0] for item_id in item_ids]
