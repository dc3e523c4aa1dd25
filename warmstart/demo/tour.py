"""The demo's guided tour. Like an application, it only publishes events to Kafka and reads lists from Redis."""

from collections.abc import Iterator, Sequence
from itertools import islice

import msgspec
import numpy as np

from warmstart.cli import redis_export
from warmstart.cli.publishing import Publisher
from warmstart.cli.terminal import escape_unprintable, print_table
from warmstart.common.errors import UserError
from warmstart.demo.worker_process import DemoWorker
from warmstart.ranking.model.model import Model
from warmstart.schemas.events import Item, RatingEvent
from warmstart.schemas.lists import StoredList, get_item_key, get_popular_key, get_user_key
from warmstart.store import list_codec
from warmstart.store.redis.client import RedisClient

_DISPLAYED_ITEM_COUNT = 5  # per list
_FAN_COUNT = 200
_VIEWER_COUNT = 240
_BUYER_COUNT = 80
# The worker's settings for `Tour.show_purchases`.
EVENT_TYPES_TOML = 'objective = "purchase"\n[event_types]\nview = { hide = false }\npurchase = {}\n'
_MAX_TITLE_LENGTH = 70
_MAX_SEARCHED_USERS = 20_000


class Tour:
    """Prints a first list, the effect of ratings, new items and a trending item, and then optionally purchases."""

    def __init__(self, worker: DemoWorker, model: Model, publisher: Publisher) -> None:
        self._worker = worker
        self._model = model
        self._publisher = publisher
        self._settings = worker.settings
        self._client = RedisClient(worker.settings)
        self._added_items: dict[str, Item] = {}

    def run(self, requested_user_id: str | None) -> dict[str, str]:
        """Run the tour for `requested_user_id`, or for a suitable user if None. Return the user id and domain shown."""
        popular = {
            domain: self._read_list(get_popular_key(self._settings.prefix, domain)).items
            for domain in self._model.description.domains
        }
        domains = [domain for domain in popular if popular[domain]]
        if not domains:
            raise UserError("No item may be listed: all are unavailable, or published in the future. Check the files.")
        user_id, liked = self._choose_user(requested_user_id) or self._create_visitor(
            self._get_item(popular[domains[0]][0])
        )
        liked_domains = sorted({item.domain for item in liked})
        domain = min(domains, key=lambda name: (name in liked_domains, name != "lectures"))
        key = get_user_key(self._settings.prefix, user_id, domain)

        _print_section(
            "1. A first list" if domain in liked_domains else f"1. From {' and '.join(liked_domains)} to {domain}"
        )
        self._print_list(f"{user_id} likes", [item.item_id for item in liked])
        first_list = self._read_list(key).items
        self._print_list(f"{domain} for {user_id}: GET {key}", first_list)

        unlisted_ids = [item for item in popular[domain] if item not in first_list] or popular[domain][::-1]
        item_to_rate = next(
            (item for item in map(self._get_item, unlisted_ids) if item not in liked), self._get_item(unlisted_ids[0])
        )
        self._show_rating_effect(user_id, item_to_rate, first_list[:_DISPLAYED_ITEM_COUNT])

        top_item_id = (first_list or popular[domain])[0]
        original_ids = list(dict.fromkeys([top_item_id, item_to_rate.item_id, unlisted_ids[-1]]))
        _print_section("3. New items reach lists", f"Nobody has seen these made-up sequels. {user_id} does nothing.")
        for item in map(self._get_item, original_ids):
            sequel = msgspec.structs.replace(
                item, item_id=f"{item.item_id[:100]}-part-2", title=f"Part 2: {item.title}", published_at="", new=True
            )
            self._added_items[sequel.item_id] = sequel
            self._publish_and_wait(self._settings.items_topic, sequel.item_id, sequel)
        self._print_list(f"new {domain} for {user_id}", self._read_list(key).new)
        key = get_item_key(self._settings.prefix, top_item_id)
        self._print_list(
            f"new beside “{_format_title(self._get_item(top_item_id))}”: GET {key}", self._read_list(key).new
        )
        self._show_trending_item(list(self._added_items.values())[-1], user_id, liked)
        return {"user": user_id, "domain": domain}

    def show_purchases(self, domain: str) -> None:
        """Publish many views of one item of `domain` and fewer orders of two others, and print the changed lists."""
        popular_key = get_popular_key(self._settings.prefix, domain)
        ids_before = self._read_list(popular_key).items
        viewed, bought, accessory = map(self._get_item, ids_before[-3:])
        _print_section(
            "5. A purchase counts for more than a view",
            f"{_VIEWER_COUNT} made-up people view “{_format_title(viewed)}” ({viewed.item_id}), and none buys it.",
            f"{_BUYER_COUNT} buy “{_format_title(bought)}” ({bought.item_id}), "
            f"a quarter of them with “{_format_title(accessory)}” ({accessory.item_id}).",
        )
        events = [RatingEvent(f"made-up-viewer-{n}", viewed.item_id, event_type="view") for n in range(_VIEWER_COUNT)]
        for n in range(_BUYER_COUNT):
            item_ids: list = [bought.item_id] if n % 4 else [bought.item_id, accessory.item_id]
            events.append(RatingEvent(f"made-up-buyer-{n}", items=item_ids, event_type="purchase", order_id=f"o{n}"))
        for event in events:
            self._publisher.publish(self._settings.ratings_topic, str(event.user_id), msgspec.json.encode(event))
        self._publisher.flush()
        self._worker.wait_until_idle()
        top_ids_before = ids_before[:_DISPLAYED_ITEM_COUNT]
        self._print_list(f"popular {domain}: GET {popular_key}", self._read_list(popular_key).items, top_ids_before)
        item_key = get_item_key(self._settings.prefix, bought.item_id)
        self._print_list(f"bought together: GET {item_key}", self._read_list(item_key).bought_together or [])

    def _show_rating_effect(self, user_id: str, item_to_rate: Item, ids_before: Sequence[str]) -> None:
        """Rate `item_to_rate`, then up to two related items, until the top of the list differs from `ids_before`.

        One rating alone may not outweigh the user's history.
        """
        _print_section("2. Ratings change the list")
        key = get_user_key(self._settings.prefix, user_id, item_to_rate.domain)
        max_rating = self._model.description.get_scale(item_to_rate.domain).high
        related_ids = self._read_list(get_item_key(self._settings.prefix, item_to_rate.item_id)).items
        for item in (item_to_rate, *map(self._get_item, related_ids[:2])):
            print(escape_unprintable(f"{user_id} gives {max_rating:g} to “{_format_title(item)}”."))
            self._publish_and_wait(
                self._settings.ratings_topic, user_id, RatingEvent(user_id, item.item_id, max_rating)
            )
            if set((ids_after := self._read_list(key).items)[:_DISPLAYED_ITEM_COUNT]).difference(ids_before):
                break
        print()
        self._print_list(f"{item_to_rate.domain} for {user_id} now", ids_after, ids_before)

    def _show_trending_item(self, item: Item, user_id: str, liked: Sequence[Item]) -> None:
        """Publish views of `item` by synthetic users who share the `liked` items, and print the changed lists."""
        keys = (
            get_popular_key(self._settings.prefix, item.domain),
            get_user_key(self._settings.prefix, user_id, item.domain),
        )
        popular_before, personal_before = (self._read_list(key).items[:_DISPLAYED_ITEM_COUNT] for key in keys)
        title = _format_title(item)
        description = f"{_FAN_COUNT} made-up people who share {user_id}'s taste view “{title}”. Nothing is retrained."
        _print_section("4. An item takes off", description)
        for fan_id in map("made-up-fan-{}".format, range(_FAN_COUNT)):
            for viewed_item in (*liked[:2], item):
                event = RatingEvent(fan_id, viewed_item.item_id)
                self._publisher.publish(self._settings.ratings_topic, fan_id, msgspec.json.encode(event))
        self._publisher.flush()
        self._worker.wait_until_idle()
        self._print_list(
            f"popular {item.domain}: GET {keys[0]}", self._read_list(keys[0]).items, previous_ids=popular_before
        )
        self._print_list(
            f"{item.domain} for {user_id}, who did nothing",
            self._read_list(keys[1]).items,
            previous_ids=personal_before,
        )

    def _choose_user(self, requested_user_id: str | None) -> tuple[str, list[Item]] | None:
        """Return a user id and that user's liked items, or None if no user likes any.

        Prefers users with the fewest domains, then with a like count close to `_DISPLAYED_ITEM_COUNT`.
        """
        model = self._model
        domain_by_row = self._model.items.domain
        like_thresholds = np.array([model.description.get_scale(name).positive for name in model.description.domains])

        def iter_candidates() -> Iterator[tuple[int, int, str, list[int]]]:
            for user_ids, account_histories in redis_export.iter_histories(self._client, requested_user_id):
                merged = account_histories.combined
                rows = model.ids.find_encoded(merged.values.data, merged.id_starts, merged.id_ends)
                is_like = (rows >= 0) & ~(merged.ratings < like_thresholds[domain_by_row[rows]])
                for user_id, user_slice in zip(user_ids, map(slice, merged.indptr, merged.indptr[1:]), strict=True):
                    if liked := rows[user_slice][is_like[user_slice]].tolist():
                        domains = set(domain_by_row[rows[user_slice][rows[user_slice] >= 0]])
                        yield len(domains), abs(len(liked) - _DISPLAYED_ITEM_COUNT), user_id, liked

        best = min(islice(iter_candidates(), _MAX_SEARCHED_USERS), default=None)
        if not best:
            return None
        _, _, user_id, liked_rows = best
        return user_id, [model.get_item(row) for row in reversed(liked_rows)]

    def _create_visitor(self, item: Item) -> tuple[str, list[Item]]:
        print("Nobody in the files likes anything, so a made-up visitor views one item.")
        self._publish_and_wait(self._settings.ratings_topic, "visitor", RatingEvent("visitor", item.item_id))
        return "visitor", [item]

    def _publish_and_wait(self, topic: str, key: str, event: msgspec.Struct) -> None:
        self._publisher.publish(topic, key, msgspec.json.encode(event))
        self._publisher.flush()
        self._worker.wait_until_idle()

    def _read_list(self, key: str) -> StoredList:
        (value,) = self._client.get_many([key])
        return list_codec.decode_list(value) if value else StoredList([], [], [], self._model.version, 0)

    def _get_item(self, item_id: str) -> Item:
        return self._added_items.get(item_id) or self._model.get_item(self._model.ids.get_rows([item_id])[0])

    def _print_list(self, heading: str, item_ids: Sequence[str], previous_ids: Sequence[str] | None = None) -> None:
        """Print the top of `item_ids` as a table, marking with an arrow those not in `previous_ids`."""
        rows = [
            (
                item.item_id,
                _format_title(item),
                ", ".join(item.categories[:2]),
                "" if item.item_id in (previous_ids or item_ids) else "←",
            )
            for item in map(self._get_item, item_ids[:_DISPLAYED_ITEM_COUNT])
        ]
        print_table(heading, ["id", "title", "categories", ""], rows)


def _format_title(item: Item) -> str:
    title = item.title or item.item_id
    return title if len(title) <= _MAX_TITLE_LENGTH else f"{title[: _MAX_TITLE_LENGTH - 1]}…"


def _print_section(heading: str, *lines: str) -> None:
    print("", heading, "=" * len(heading), *map(escape_unprintable, lines), "", sep="\n", flush=True)
