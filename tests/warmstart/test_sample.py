from collections import Counter

from warmstart.sample import COLD_START_USER, generate_sample


def test_sample_is_deterministic_per_seed():
    assert generate_sample(50, seed=1) == generate_sample(50, seed=1) != generate_sample(50, seed=2)


def test_item_ids_and_titles_are_unique():
    items = generate_sample(2).items
    assert Counter(item.domain for item in items) == {"books": 200, "films": 200, "lectures": 200}
    assert len({item.item_id for item in items}) == len({item.title for item in items}) == 600


def test_cold_start_user_rates_only_astronomy_books():
    sample = generate_sample(50)
    rated_ids = {rating.item_id for rating in sample.ratings if rating.user_id == COLD_START_USER}
    domain_topic_pairs = [(item.domain, item.categories[0]) for item in sample.items if item.item_id in rated_ids]
    assert domain_topic_pairs == [("books", "astronomy")] * 3
