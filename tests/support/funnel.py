"""A generated shop whose users view, cart and buy, and the settings that declare those types."""

import numpy as np
import polars as pl

import warmstart

START_MS = 1_700_000_000_000
MINUTE_MS = 60_000
SHOP_SETTINGS = {
    "objective": "purchase",
    "event_types": {"view": {"hide": False}, "cart": {"hide": False}, "purchase": {}},
}
CART_RATE = 0.3  # of views
PURCHASE_RATE = 0.6  # of carts


def make_events(rows):
    """Return a frame of (user id, item id, event type) rows, one minute apart."""
    frame = pl.DataFrame(rows, ["user_id", "item_id", "event_type"], orient="row")
    return frame.with_columns(timestamp=START_MS + MINUTE_MS * pl.int_range(pl.len()))


def generate_shop(user_count=900, seed=0):
    """Return the events of users who each browse `tea-0` to `tea-29` or `tool-0` to `tool-29`.

    Every user also views `browsed`, which only the first one buys.
    """
    rng = np.random.default_rng(seed)
    rows = []
    for user in range(user_count):
        user_id = f"u{user}"
        viewed = [f"{('tea', 'tool')[user % 2]}-{number}" for number in rng.choice(30, 8, replace=False)]
        carted = [item_id for item_id in viewed if rng.random() < CART_RATE]
        rows += [(user_id, item_id, "view") for item_id in ("browsed", *viewed)]
        rows += [(user_id, item_id, "cart") for item_id in carted]
        rows += [(user_id, item_id, "purchase") for item_id in carted if rng.random() < PURCHASE_RATE]
    return make_events([("u0", "browsed", "purchase"), *rows])


def train_shop(events, items=None, **settings):
    return warmstart.train(events, items, encoder="none", **SHOP_SETTINGS | settings)


def get_ids(frame):
    return frame["item_id"].to_list()
