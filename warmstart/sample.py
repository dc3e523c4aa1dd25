"""Generates a synthetic catalogue of books, films and lectures, with ratings.

All titles, authors and users are fictional. Each user prefers the same one or two topics in every
domain, which gives the model a cross-domain signal to learn.
"""

import itertools
import random
import sys
from pathlib import Path
from typing import NamedTuple

import msgspec

from warmstart.schemas.events import Item, RatingEvent
from warmstart.schemas.times import DAY_MS, format_time, parse_date

# topic: (parent category, subjects)
TOPICS = {
    "astronomy": ("science", ["Black Holes", "Exoplanets", "Comets", "Dark Matter", "Distant Galaxies"]),
    "oceans": ("science", ["Coral Reefs", "Whales", "Tides", "Deep-Sea Vents", "Polar Seas"]),
    "computing": ("technology", ["Neural Networks", "Compilers", "Databases", "Ciphers", "Search Engines"]),
    "engineering": ("technology", ["Bridges", "Railways", "Robots", "Wind Turbines", "Airships"]),
    "history": ("humanities", ["Roman Roads", "Viking Voyages", "Medieval Guilds", "Pyramids", "Silk Traders"]),
    "music": ("humanities", ["Jazz", "String Quartets", "Opera", "Folk Songs", "Synthesizers"]),
    "cooking": ("everyday life", ["Sourdough", "Spices", "Street Food", "Cheese", "Noodles"]),
    "gardening": ("everyday life", ["Orchards", "Bees", "Wildflowers", "Compost", "Herb Gardens"]),
}
# domain: (item types, title templates)
DOMAINS = {
    "books": (
        ["paperback", "hardback"],
        ["A Short Book of {}", "{} for the Curious", "The Story of {}", "Notes on {}", "A Field Guide to {}"],
    ),
    "films": (
        ["documentary", "short"],
        ["Chasing {}", "{}: The Untold Story", "A Year of {}", "In Search of {}", "The World of {}"],
    ),
    "lectures": (
        ["lecture", "keynote", "tutorial"],
        ["Introduction to {}", "Open Problems in {}", "What We Know about {}", "Rethinking {}", "{} in Practice"],
    ),
}
_SURNAMES = list(
    itertools.product(["Quill", "Thistle", "Marl", "Fenn", "Bram", "Osk"], ["owick", "enhurst", "avane", "imere"])
)
_START_TIME_MS = parse_date("2020-01-01")  # old enough that no item counts as new
_OFF_TOPIC_FRACTION = 0.12  # fraction of a user's ratings whose topic is chosen from all topics

COLD_START_USER = "ana"
"""A user who has rated astronomy books, and nothing else."""


class Sample(NamedTuple):
    items: list[Item]  # an item's first category is its topic
    ratings: list[RatingEvent]  # oldest first
    hierarchy: list[dict[str, str]]

    def write_files(self, directory: Path) -> dict[str, Path]:
        """Write each field to `directory` as JSON Lines, and return the paths by field (and CLI option) name."""
        directory.mkdir(parents=True, exist_ok=True)
        paths = {name: directory / f"{name}.jsonl" for name in self._fields}
        for name, path in paths.items():
            path.write_bytes(msgspec.json.Encoder().encode_lines(getattr(self, name)))
        return paths


def generate_sample(user_count: int = 1000, seed: int = 0) -> Sample:
    """Generate 600 items, and about 20 ratings for each of `user_count` users."""
    rng = random.Random(seed)
    items = [item for domain in DOMAINS for item in _generate_items(domain, rng)]
    item_groups = {
        (domain, topic): [item for item in items if (item.domain, item.categories[0]) == (domain, topic)]
        for domain, topic in itertools.product(DOMAINS, TOPICS)
    }
    for group in item_groups.values():
        rng.shuffle(group)  # an item's rank in its group determines its popularity
    ratings = [
        rating
        for user_number in range(1, user_count)
        for rating in _generate_user_ratings(f"user-{user_number}", item_groups, rng)
    ]
    ratings += [_generate_rating_event(COLD_START_USER, item, 5, rng) for item in item_groups["books", "astronomy"][:3]]
    ratings.sort(key=lambda rating: str(rating.timestamp))
    hierarchy = [{"field": "categories", "child": topic, "parent": field} for topic, (field, _) in TOPICS.items()]
    hierarchy += [
        {"field": "parent", "child": _format_school_name(topic), "parent": f"{field} faculty"}
        for topic, (field, _) in TOPICS.items()
    ]
    return Sample(items, ratings, hierarchy)


def _format_school_name(topic: str) -> str:
    return f"{topic} summer school"


def _generate_items(domain: str, rng: random.Random) -> list[Item]:
    types, title_templates = DOMAINS[domain]
    items: list[Item] = []
    for topic, (_, subjects) in TOPICS.items():
        authors = [f"{rng.choice('ACEJLMRT')}. {''.join(name)}" for name in rng.sample(_SURNAMES, 5)]
        for subject, title_template in itertools.product(subjects, title_templates):
            item_type = rng.choice(types)
            other_subject = rng.choice([other for other in subjects if other != subject])
            description = f"A {item_type} on {topic}: mostly {subject.lower()}, with a look at {other_subject.lower()}."
            items.append(
                Item(
                    item_id=f"{domain[0]}{len(items) + 1}",
                    domain=domain,
                    title=title_template.format(subject),
                    description=description,
                    authors=tuple(rng.sample(authors, rng.choice([1, 1, 2]))),
                    categories=(topic, subject.lower()),
                    parent=_format_school_name(topic) if domain == "lectures" else "",
                    type=item_type,
                    language="en" if rng.random() < 0.85 else "de",
                    published_at=format_time(_START_TIME_MS + rng.randrange(1000) * DAY_MS),
                )
            )
    return items


def _generate_user_ratings(
    user_id: str, item_groups: dict[tuple[str, str], list[Item]], rng: random.Random
) -> list[RatingEvent]:
    topics = rng.sample(list(TOPICS), rng.choice([1, 1, 2]))
    ratings_by_id: dict[str, tuple[Item, int]] = {}
    for domain in rng.sample(list(DOMAINS), rng.choice([1, 2, 3, 3])):
        for _ in range(rng.randint(6, 16)):
            topic = rng.choice(list(TOPICS) if rng.random() < _OFF_TOPIC_FRACTION else topics)
            group = item_groups[domain, topic]
            (item,) = rng.choices(group, [1 / (rank + 4) for rank in range(len(group))])
            ratings_by_id[item.item_id] = (
                item,
                rng.choice([3, 4, 4, 5, 5, 5] if topic in topics else [1, 2, 2, 3, 3, 4]),
            )
    return [_generate_rating_event(user_id, item, rating, rng) for item, rating in ratings_by_id.values()]


def _generate_rating_event(user_id: str, item: Item, rating: int, rng: random.Random) -> RatingEvent:
    time_ms = _START_TIME_MS + 1000 * DAY_MS + rng.randrange(700 * DAY_MS // 1000) * 1000
    return RatingEvent(user_id, item.item_id, rating, format_time(time_ms))


if __name__ == "__main__":
    print(*generate_sample().write_files(Path(sys.argv[1] if sys.argv[1:] else "sample")).values(), sep="\n")
