import numpy as np
import pytest
from msgspec.structs import replace

from tests.support.lectures import SUBJECTS, make_arrival, train_lecture_model, write_encoder
from tests.support.models import NOW, make_dataset, make_histories, make_model, make_ranker
from warmstart.ranking.cold_items import content_snapshot
from warmstart.ranking.model import versions
from warmstart.ranking.model.catalogue import Catalogue
from warmstart.ranking.ranker import Ranker
from warmstart.ranking.related import item_lists
from warmstart.ranking.related.item_lists import (
    ItemListUpdater,
    explain_item_pairs,
    rank_next_items,
    rank_related_items,
)
from warmstart.schemas.events import Item, ItemChange
from warmstart.schemas.settings import Settings
from warmstart.schemas.times import DAY_MS

LIST_SIZE = 4
SETTINGS = Settings(new_items=12)


@pytest.fixture(scope="module", params=["paper", "blend"])
def model(request, tmp_path_factory):
    write_encoder(directory := tmp_path_factory.mktemp("encoder"))
    return train_lecture_model(request.param, str(directory))


def get_item_ids(ranker, rows):
    return [ranker.catalogue.ids.get_id(row) for row in rows if row >= 0]


def index_lists_by_id(ranker, pages):
    return {
        ranker.catalogue.ids.get_id(row): (
            get_item_ids(ranker, items),
            get_item_ids(ranker, next_rows),
            get_item_ids(ranker, new),
        )
        for rows, lists, next_lists, *_ in pages
        for row, items, _, new, next_rows in zip(rows, *lists, next_lists, strict=True)
    }


def generate_change(model, rng, now):
    trained_item = model.get_item(int(rng.integers(12)))
    item_id = trained_item.item_id if rng.random() < 0.25 else f"n{rng.integers(30)}"
    subject = str(rng.choice(SUBJECTS))
    change = make_arrival(item_id, subject, rng.integers(4), "lectures" if rng.random() < 0.8 else "podcasts", now)
    candidates = [
        change,
        change,
        change,
        ItemChange(item_id, deleted=True),
        change._replace(blocked=True),
        change._replace(item=replace(change.item, new=False)),
        change._replace(item=Item(item_id, "lectures")),
        ItemChange(trained_item.item_id),
        change._replace(item=replace(change.item, parent="course")),
    ]
    return candidates[rng.integers(len(candidates))]


def generate_history(model, rng):
    """Return five random ratings. Every fourth item is always disliked."""
    item_ids = [*(model.get_item(row).item_id for row in range(8)), *(f"n{n}" for n in range(12))]
    return {item_ids[n]: 1 if n % 4 == 0 else 5 for n in rng.choice(len(item_ids), 5, replace=False)}


@pytest.mark.parametrize("seed", [0, 1])
def test_incremental_lists_equal_rebuilt_lists_after_random_changes(model, seed, monkeypatch):
    monkeypatch.setattr(item_lists, "RERANK_CANDIDATE_COUNT", 6)
    monkeypatch.setattr(item_lists, "_MAX_PAGE_ROWS", 70)
    monkeypatch.setattr(content_snapshot, "MAX_SEARCH_POOL_SIZE", 10)
    rng = np.random.default_rng(seed)
    now = NOW
    latest_changes = {}
    histories = []
    ranker = Ranker(Catalogue(model, SETTINGS, now))
    updater = ItemListUpdater(LIST_SIZE)
    stored = {}
    for step in range(20):
        now += int(rng.choice([1, DAY_MS, 12 * DAY_MS]))
        changes = {
            change.item_id: change
            for change in (generate_change(model, rng, now) for _ in range(rng.choice([0, 1, 3, 25])))
        }
        latest_changes |= changes
        ranker = Ranker(ranker.catalogue.with_changes(list(changes.values()), now), previous=ranker)
        if step % 3:
            histories = [*histories[-30:], *(generate_history(model, rng) for _ in range(rng.choice([1, 8])))]
        ranker = ranker.with_activity(make_histories(ranker, *histories))
        pages = updater.iter_changed_pages(ranker)
        if step % 5 == 3:  # abandon the scan after one page that is never stored
            next(pages, None)
            continue
        written = index_lists_by_id(ranker, pages)
        assert step % 5 == 4 or all(stored.get(item_id) != value for item_id, value in written.items())
        stored = {
            item_id: value
            for item_id, value in (stored | written).items()
            if not (item_id in latest_changes and latest_changes[item_id].deleted)
        }

        shuffled = [list(latest_changes.values())[n] for n in rng.permutation(len(latest_changes))]
        rebuilt = Ranker(Catalogue(model, SETTINGS, now).with_changes(shuffled, now))
        rebuilt = rebuilt.with_activity(make_histories(rebuilt, *histories[::-1]))
        assert stored == index_lists_by_id(rebuilt, ItemListUpdater(LIST_SIZE).iter_changed_pages(rebuilt))
        rows = rebuilt.catalogue.ids.get_rows(list(stored)[-3:])
        assert (
            index_lists_by_id(
                rebuilt,
                [(rows, rank_related_items(rebuilt, rows, LIST_SIZE), rank_next_items(rebuilt, rows, LIST_SIZE).rows)],
            ).items()
            <= stored.items()
        )
        users = [{"algebra-0": 5, "n1": None, "botany-1": 1}, {f"n{n}": 5 for n in range(9)}]
        batched = ranker.rank(make_histories(ranker, *users), LIST_SIZE).new[:, 0]
        individual = [rebuilt.rank(make_histories(rebuilt, user), LIST_SIZE).new[0, 0] for user in users]
        assert [get_item_ids(ranker, rows) for rows in batched] == [get_item_ids(rebuilt, rows) for rows in individual]


def test_lists_are_full_and_contain_only_eligible_items(model):
    rng = np.random.default_rng(2)
    ranker = make_ranker(
        model,
        list({change.item_id: change for change in (generate_change(model, rng, NOW) for _ in range(80))}.values()),
    )
    catalogue = ranker.catalogue
    rows = np.flatnonzero(ranker.catalogue.domain >= 0)
    for allowed in (None, rng.random(catalogue.size) < 0.3):
        for row, items, scores, new in zip(rows, *rank_related_items(ranker, rows, 40, allowed), strict=True):
            is_eligible = (
                catalogue.listed & (catalogue.domain == catalogue.domain[row]) & (np.arange(catalogue.size) != row)
            )
            is_eligible &= True if allowed is None else allowed
            for list_rows, is_candidate in ((items, is_eligible), (new, is_eligible & catalogue.is_new)):
                count = min(40, is_candidate.sum())
                assert len(set(list_rows[:count])) == count == (list_rows >= 0).sum()
                assert is_candidate[list_rows[:count]].all()
            assert (np.diff(scores) <= 0).all()


def test_new_item_and_similar_items_list_each_other():
    ranker = make_ranker(train_lecture_model(), [make_arrival(f"new-{subject}", subject) for subject in SUBJECTS])
    lists = index_lists_by_id(ranker, ItemListUpdater(LIST_SIZE).iter_changed_pages(ranker))
    assert np.mean([lists[f"{subject}-{n}"][2][0] == f"new-{subject}" for subject in SUBJECTS for n in range(30)]) > 0.9
    assert all("ethics" in name for name in lists["new-ethics"][0] + lists["ethics-3"][0])


def test_untrained_domain_is_ranked_by_content(model):
    ranker = make_ranker(
        model, [make_arrival(f"{subject}{n}", subject, n, "podcasts") for subject in SUBJECTS for n in (0, 1)]
    )
    assert index_lists_by_id(ranker, ItemListUpdater(1).iter_changed_pages(ranker))["cinema0"][0] == ["cinema1"]
    history = make_histories(ranker, {"cinema-2": 5, "cinema0": 5})
    assert get_item_ids(ranker, ranker.rank(history, 1).items[0, 1]) == ["cinema1"]


def test_reloaded_model_yields_all_lists_again_unchanged(model, tmp_path):
    changes = [make_arrival(f"new-{subject}", subject) for subject in SUBJECTS]
    updater = ItemListUpdater(LIST_SIZE)
    ranker = make_ranker(model, changes)
    reloaded_ranker = make_ranker(versions.load_model(tmp_path, versions.save_model(model, tmp_path)), changes)
    first, unchanged, reloaded = (
        index_lists_by_id(snapshot, updater.iter_changed_pages(snapshot))
        for snapshot in (ranker, ranker, reloaded_ranker)
    )
    assert (len(first), unchanged, reloaded) == (186, {}, first)


def test_related_items_are_explained_by_cooccurrence_and_content():
    items = [Item("a", "d", authors=("Ann",)), Item("b", "d"), Item("c", "d", authors=("Ann",)), Item("z", "d")]
    ranker = make_ranker(make_model(make_dataset(items, [(user, name, 5) for user in (0, 1, 2) for name in "ab"])))
    lists = rank_related_items(ranker, [0], 3)
    assert (get_item_ids(ranker, lists.items[0]), lists.scores[0].tolist()) == (
        ["b", "c", "z"],
        pytest.approx([1, 0.5, 0]),
    )
    assert explain_item_pairs(ranker, 0, lists.items[0]) == [{"liked_together": 1}, pytest.approx({"authors": 0.5}), {}]
