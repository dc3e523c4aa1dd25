"""The sentences that explain why an item is listed. Each is checked against the raw ratings and items."""

import re
from collections import Counter, defaultdict
from dataclasses import replace

import msgspec
import pytest

from tests.support.lectures import write_encoder
from tests.support.models import NOW, make_activity, make_histories, make_model, make_ranker, make_topic_dataset
from warmstart.offline.input.dataset_reader import read_dataset
from warmstart.offline.training.pipeline import train_model
from warmstart.offline.training.progress import Progress
from warmstart.ranking.core.batches import EMPTY_HISTORY
from warmstart.ranking.core.reasons import Reason
from warmstart.ranking.pipeline import Pipeline
from warmstart.ranking.policy.rules import Rules
from warmstart.sample import generate_sample
from warmstart.schemas.events import Item, ItemChange
from warmstart.schemas.rules import ListSettings
from warmstart.schemas.settings import Settings, Training
from warmstart.worker.api import entries
from warmstart.worker.api.explanations import describe_for_user, describe_popular_item, describe_related_item

CHESS_TITLE = "“chess books1”"
LONG_TITLE_ITEM = Item("long", "books", "B" * 500, categories=("chess",))
LECTURES = [Item(f"lecture-{n}", "books", f"Lecture {n}", parent="course") for n in range(1, 8)]


@pytest.fixture(scope="module")
def ranker():
    arrivals = [ItemChange(item.item_id, item, arrived_at_ms=NOW) for item in (LONG_TITLE_ITEM, *LECTURES)]
    return make_ranker(make_model(make_topic_dataset(), "blend"), arrivals)


def get_row(ranker, item_id):
    return int(ranker.catalogue.ids.get_rows([item_id])[0])


def describe(ranker, item_id, signals, *liked_ids, interests=()):
    """Return the sentence for a user whose `liked_ids` contributed in descending order."""
    liked_rows = {row: row for row in ranker.catalogue.ids.get_rows(liked_ids).tolist()}
    reason = Reason(0, signals, dict.fromkeys(liked_rows, 1.0))
    return describe_for_user(ranker, get_row(ranker, item_id), reason, liked_rows, interests)


def make_rules(**settings):
    return Rules.from_settings(msgspec.convert({"domains": ["books"]} | settings, ListSettings), 10, name="home")


def explain_user_list(ranker, history, rules):
    pipeline = Pipeline(ranker)
    explain = entries.make_personal_explainer(pipeline, history, rules)
    return entries.build_entries(ranker.catalogue, pipeline.rank_for_user(history, rules, 10), rules, 0, explain)


def explain_item_list(ranker, item_id, field, rules):
    pipeline = Pipeline(ranker)
    row = get_row(ranker, item_id)
    lists = (pipeline.rank_next if field == "next" else pipeline.rank_related)(row, rules, 10)
    explain = entries.make_related_explainer(pipeline, EMPTY_HISTORY, rules, row, field)
    return entries.build_entries(ranker.catalogue, lists, rules, 0, explain)[0]


@pytest.mark.parametrize(
    ("signals", "liked_ids", "expected"),
    [
        ({"liked_together": 2, "content": 1}, ["books-chess-1"], f"People who liked {CHESS_TITLE} liked this"),
        ({"liked_together": 2}, ["books-baking-0", "books-chess-1"], f"People who liked {CHESS_TITLE} liked this"),
        ({"taken_next": 2}, ["books-chess-1"], f"People went on to this after {CHESS_TITLE}"),
        ({"taken_next_lately": 2}, ["long"], f"Based on your interest in “{'B' * 80}…”"),
        ({"liked_together": 2, "content": 1}, ["books-chess-14"], "Similar to “chess books14”"),  # nobody rated it
        ({"content": 1}, ["books-baking-0"], "Based on your interest in “baking books0”"),
        ({"popularity": 2, "content": 1}, ["books-chess-1"], "Popular"),
        ({"predicted_popularity": 2, "factors": 1}, ["books-chess-1"], f"Based on your interest in {CHESS_TITLE}"),
        ({"interests": 1}, [], "For your interest in Chess"),
        ({"predicted_popularity": 2, "topic": 0.01}, ["books-chess-1"], "Popular"),
    ],
)
def test_largest_signal_with_a_true_sentence_is_used(ranker, signals, liked_ids, expected):
    assert describe(ranker, "books-chess-0", signals, *liked_ids, interests=["baking", "Chess"]) == expected


def test_related_sentence_states_only_what_the_items_share(ranker):
    chess, other_chess, baking = (get_row(ranker, f"books-{name}") for name in ("chess-0", "chess-1", "baking-0"))
    assert describe_related_item(ranker, chess, other_chess, {"categories": 1}) == "Also in chess"
    assert describe_related_item(ranker, chess, other_chess, {"liked_together": 1}) == "Liked by the same people"
    signals = dict.fromkeys(("categories", "liked_together", "taken_next", "title", "parent"), 1)
    assert describe_related_item(ranker, chess, baking, signals) == "Suggested for this item"


def test_item_with_few_likes_is_not_described_as_liked_or_popular(ranker):
    assert describe(ranker, "books-chess-13", {"popularity": 3}) == "From the catalogue"
    assert describe(ranker, "books-chess-14", {"own_audience": 3}) == "From the catalogue"
    assert describe(ranker, "books-chess-14", {"own_audience": 3}, interests=["chess"]) == "For your interest in chess"


def test_new_item_cites_no_unrelated_like(ranker):
    assert describe(ranker, "long", {"topic": 1}, "books-baking-0") == "New"


def test_shared_category_is_cited_where_content_is_not_similar(ranker, monkeypatch):
    monkeypatch.setattr("warmstart.worker.api.explanations._MIN_SUBJECT_SIMILARITY", 1)
    assert describe(ranker, "books-chess-0", {"content": 1}, "books-chess-1") == f"In chess, like {CHESS_TITLE}"


def test_model_without_support_states_no_trained_fact(ranker):
    older_ranker = make_ranker(replace(ranker.catalogue.model, support=None))
    text = describe(older_ranker, "books-chess-0", {"liked_together": 1}, "books-chess-1")
    assert text == f"Based on your interest in {CHESS_TITLE}"


@pytest.mark.parametrize(
    ("user_count", "rating", "hours_between", "is_liked_together", "is_taken_after"),
    [(2, 5, 1, True, True), (1, 5, 1, False, False), (9, 3, 1, False, True), (9, 5, 0, True, False)],
    ids=["two users", "one user", "lukewarm ratings", "one basket"],
)
def test_streamed_facts_need_several_users(
    ranker, user_count, rating, hours_between, is_liked_together, is_taken_after
):
    history = [("long", 5, hours_between), ("books-chess-14", rating, 0)]
    facts = ranker.with_activity(make_activity(ranker, *[history] * user_count)).facts
    source, target = (get_row(ranker, item_id) for item_id, _, _ in history)
    assert facts.is_liked_together(source, target) == facts.is_liked_together(target, source) == is_liked_together
    assert (facts.is_taken_after(source, target), facts.is_taken_after(target, source)) == (is_taken_after, False)


def test_trending_means_well_above_the_usual_rate(ranker):
    daily_likes = {
        "books-chess-0": [10] + [20] * 20,
        "books-chess-1": [20] + [2] * 20,
        "books-chess-2": [0, 0, 0, 100] + [2] * 17,
        "books-chess-13": [2],
    }
    users = [
        [(item_id, 5, 24 * days_ago + 12 * n // count)]
        for item_id, counts in daily_likes.items()
        for days_ago, count in enumerate(counts)
        for n in range(count)
    ]
    ranker = ranker.with_activity(make_activity(ranker, *users))
    texts = [describe_popular_item(ranker, get_row(ranker, item_id)) for item_id in daily_likes]
    assert texts == ["Popular", "Trending today", "Trending this week", "From the catalogue"]
    assert describe(ranker, "books-chess-1", {"factors": 1}, "books-chess-0").startswith("Trending today, and based")


def test_only_the_immediate_successor_is_next_in_the_series(ranker):
    texts = [entry.why.text for entry in explain_item_list(ranker, "lecture-1", "next", make_rules())]
    assert texts == ["Next in the series"] + ["Later in the series"] * 5
    items, _ = explain_user_list(ranker, make_histories(ranker, {"lecture-1": 5, "lecture-2": 5}), make_rules())
    assert [entry.item_id for entry in items if entry.why.text.startswith("Next")] == ["lecture-3"]


def test_boost_is_a_signal_of_its_own(ranker):
    rules = make_rules(boost=[{"filter": {"categories": "chess"}, "by": 1000}])
    history = make_histories(ranker, {"books-chess-0": 5})
    items, new_entries = explain_user_list(ranker, history, rules)
    for entry in (items[0], explain_item_list(ranker, "books-chess-0", "items", rules)[0]):
        assert entry.why.text == "Featured"
        assert entry.why.signals["boost"] == pytest.approx(0.999 * entry.score, rel=1e-4)
        assert sum(entry.why.signals.values()) == pytest.approx(entry.score, rel=1e-4)
    assert new_entries[0].why.signals["boost"] > 0
    assert abs(new_entries[0].why.signals.get("trending", 0)) < 1e-4
    [why] = entries.make_popular_explainer(Pipeline(ranker), rules)([get_row(ranker, "books-chess-13")], "items", 10)
    assert why.text == "Featured"


@pytest.mark.parametrize("encoder", ["none", pytest.param("local", marks=pytest.mark.slow)])
def test_sentences_on_the_sample_agree_with_its_raw_ratings(tmp_path, encoder):
    if encoder == "local":
        (encoder_directory := tmp_path / "encoder").mkdir()
        write_encoder(encoder_directory)
        encoder = str(encoder_directory)
    sample = generate_sample(user_count=150)
    dataset = read_dataset(Settings(), **{kind: [path] for kind, path in sample.write_files(tmp_path).items()})
    arrivals = [msgspec.structs.replace(item, item_id=f"new-{item.item_id}", published_at="") for item in sample.items]
    model = train_model(dataset, Training(encoder=encoder), Progress())
    ranker = make_ranker(model, [ItemChange(item.item_id, item, arrived_at_ms=NOW) for item in arrivals[::40]])
    items_by_title = {item.title: item for item in sample.items}
    likers = defaultdict(set)
    times = defaultdict(dict)
    histories = defaultdict(dict)
    for event in sample.ratings:
        histories[event.user_id][event.item_id] = event.rating
        times[event.item_id][event.user_id] = event.timestamp
        if event.rating >= 4:
            likers[event.item_id].add(event.user_id)

    def is_true(text, source, entry):
        if "who liked" in text or text == "Liked by the same people":
            return len(likers[source.item_id] & likers[entry.item_id]) >= 2
        if "on to this" in text:
            return sum(times[entry.item_id].get(user, "") > time for user, time in times[source.item_id].items()) >= 2
        return not re.search("imilar|^In ", text) or source.categories[0] == entry.categories[0]

    sentences = []
    for history in [*list(histories.values())[:20], *({item.item_id: 5} for item in sample.items[::20])]:
        items, new_entries = explain_user_list(ranker, make_histories(ranker, history), make_rules())
        for entry in items + new_entries:
            for title in re.findall("“(.*)”", entry.why.text):
                sentences.append((entry.why.text, items_by_title[title], entry))
    for item in sample.items[:200:10]:
        for field in ("items", "next"):
            sentences += [
                (entry.why.text, item, entry) for entry in explain_item_list(ranker, item.item_id, field, make_rules())
            ]
    assert [sentence for sentence in sentences if not is_true(*sentence)] == []
    kinds = Counter(" ".join(text.split()[:2]) for text, _, _ in sentences)
    assert min(kinds[kind] for kind in ("People who", "Similar to", "Liked by", "People go")) >= 10, kinds
