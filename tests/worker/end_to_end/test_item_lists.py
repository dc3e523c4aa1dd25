"""Tests the stored `next` and related lists of items end to end."""

from tests.support.models import make_dataset, make_model
from tests.support.stack import Stack
from warmstart.ranking.model import versions
from warmstart.schemas.events import Item


def test_next_items_follow_series_order_then_user_behaviour_and_revert_after_erasure(
    tmp_path, kafka, redis_url, prefix
):
    versions.publish_model(make_model(make_dataset([Item("quiz", "talks")])), tmp_path / "model", keep=2)
    with Stack(tmp_path, kafka, redis_url, prefix, tmp_path / "model") as stack:
        stack.start_worker()
        course = [{"item_id": f"l{n}", "title": f"Lecture {n}", "parent": "course"} for n in (10, 4, 3, 2, 11)]
        stack.publish_items(*course).wait_until_idle()
        assert stack.read_json("item:l3")["next"] == ["l4", "l10", "l11"]
        assert stack.read_json("item:quiz")["next"] == []

        users = [f"user-{n}" for n in range(12)]
        for item, time in (("l3", "2026-01-01T10:00:00Z"), ("quiz", "2026-01-01T11:00:00Z")):
            stack.publish_ratings(*({"user_id": user, "item_id": item, "timestamp": time} for user in users))
        value = stack.wait_until_idle().read_json("item:l3")
        assert (value["items"][0], value["next"][:2], stack.read_json("item:quiz")["next"]) == (
            "quiz",
            ["quiz", "l4"],
            [],
        )

        stack.publish_ratings(*({"op": "forget", "user_id": user} for user in users))
        assert stack.wait_until_idle().read_json("item:l3")["next"] == ["l4", "l10", "l11"]
