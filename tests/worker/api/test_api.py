"""The read API of a real worker. In the sample, ana has rated three astronomy books."""

import json
import re
import socket
from collections import Counter

import jsonschema
import pytest
from openapi_spec_validator import validate

from warmstart.schemas.times import get_current_time_ms
from warmstart.worker.api.schema import MAX_BODY_BYTES


def get_item_ids(entries):
    return [entry["item_id"] for entry in entries]


def get_films_for_ana(site, **parameters):
    return site.get_json("user", user="ana", domain="films", **parameters)


@pytest.fixture(scope="module")
def new_films(site):
    """Publish one new film for each of six topics, and return their ids."""
    topics = ["cooking", "music", "astronomy", "history", "oceans", "gardening"]
    films = [
        {"item_id": f"new-{topic}", "domain": "films", "title": f"More {topic}", "categories": [topic]}
        for topic in topics
    ]
    site.publish_items(*films).wait_until_idle()
    return get_item_ids(films)


def test_user_list_equals_stored_list(site, new_films):
    response = get_films_for_ana(site)
    stored = site.read_user_list("ana", "films")
    assert (response["source"], response["domain"], response["model"]) == ("personal", "films", "1")
    assert (get_item_ids(response["items"]), get_item_ids(response["new"])) == (stored["items"], stored["new"])
    assert [entry["score"] for entry in response["items"]] == pytest.approx(stored["scores"], abs=0.01)
    assert [site.items[item].categories[0] for item in stored["items"][:3]] == ["astronomy"] * 3


def test_unknown_user_gets_popular_list_with_popular_source(site):
    response = site.get_json("user", user="nobody", domain="books")
    assert response["source"] == "popular"
    assert get_item_ids(response["items"]) == site.read_json("popular:books")["items"]


def test_related_lists_equal_stored_lists(site, new_films):
    response = site.get_json("related", item="f1")
    stored = site.read_json("item:f1")
    assert (get_item_ids(response["items"]), get_item_ids(response["new"])) == (stored["items"], stored["new"])
    assert stored["new"][0] == "new-astronomy"


@pytest.mark.parametrize(
    ("route", "subject"), [("user", {"user": "ana"}), ("popular", {}), ("related", {"item": "f1"})]
)
def test_filtered_list_is_full_or_contains_all_matching_items(site, route, subject):
    subject = subject | ({} if route == "related" else {"domain": "films"})
    films = [item for item in site.items.values() if item.domain == "films"]
    cooking = get_item_ids(
        site.get_json(route, **subject, category="Cooking", type=["short", "documentary"], size=20)["items"]
    )
    assert [site.items[item].categories[0] for item in cooking] == ["cooking"] * 20
    german = {item.item_id for item in films if item.language == "de" and item.categories[0] in ("music", "history")}
    assert (
        set(get_item_ids(site.get_json(route, **subject, category="humanities", language="de")["items"]))
        == german
        != set()
    )
    assert site.get_json(route, **subject, language="xx")["items"] == []


def test_excluded_ids_are_replaced(site):
    top_ids = get_item_ids(get_films_for_ana(site)["items"])
    status, response = site.send_request(
        "/v1/user", {"user": "ana", "domain": "films", "exclude": [*top_ids, "unknown"]}
    )
    assert status == 200
    assert len(set(get_item_ids(response["items"])) - set(top_ids)) == 30


def test_max_per_category_of_one_covers_every_category_without_a_score_floor(site):
    options = {"max_per": '{"categories": 1}', "size": 8, "language": ["en", "de"]}
    assert len(get_films_for_ana(site, min_score_ratio=1, **options)["items"]) < 8
    listed = get_item_ids(get_films_for_ana(site, min_score_ratio=0, **options)["items"])
    assert len({site.items[item].categories[0] for item in listed}) == 8
    assert listed[0] == get_item_ids(get_films_for_ana(site)["items"])[0]


def test_max_per_author_keeps_list_full(site):
    listed = get_films_for_ana(site, max_per_author=2)["items"]
    assert len(set(get_item_ids(listed))) == 30
    assert max(Counter(author for entry in listed for author in entry["authors"]).values()) == 2


def test_filter_reads_the_wall_clock_and_the_requested_item(site):
    for offset, expected_count in (("0", 30), ("-5000w", 0)):
        raw_filter = json.dumps({"published_at": {"$lte": {"$now": offset}}})
        assert len(get_films_for_ana(site, filter=raw_filter)["items"]) == expected_count
    item = next(item for item in site.items.values() if item.categories)
    raw_filter = json.dumps({"categories": {"$ne": {"$item": "categories"}}})
    related = site.get_json("related", item=item.item_id, filter=raw_filter)["items"]
    assert related and not any({*entry["categories"]} & {*item.categories} for entry in related)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"max_per": {"author": 1}}, "Did you mean authors?"),
        ({"max_per": {"authors": 0}}, "`max_per` must be an object"),
        ({"rank_by_value": "margin"}, "No item has the attribute margin"),
        ({"filter": {"type": {"$item": "type"}}}, "only items' lists"),
    ],
)
def test_invalid_rule_option_is_rejected_with_its_cause(site, options, expected_message):
    status, response = site.send_request("/v1/user", {"user": "ana", "domain": "films"} | options)
    assert status == 400 and expected_message in response["error"]


def test_new_items_are_interleaved_evenly(site, new_films):
    response = get_films_for_ana(site, size=10, new_share=0.2)
    assert len(set(get_item_ids(response["items"]))) == 10
    assert [n for n, entry in enumerate(response["items"]) if entry["score"] is None] == [4, 9]
    assert get_item_ids(response["items"][4::5]) == get_item_ids(response["new"][:2])
    assert response["new"][0]["item_id"] == "new-astronomy"
    assert len(set(get_item_ids(get_films_for_ana(site, size=20, new_share=1)["items"]))) == 20


def test_visitor_list_equals_list_of_user_with_same_views(site):
    viewed = ["b151", "b160", "f155"]  # cooking
    site.publish_ratings(
        *(
            {"user_id": "viewer", "item_id": item, "timestamp": get_current_time_ms() - 1000 * n}
            for n, item in enumerate(viewed)
        )
    )
    site.wait_until_idle()
    history = get_item_ids(site.get_json("history", user="viewer")["entries"])[::-1]
    response = site.get_json("visitor", item=[*history, "unknown"], domain="films")
    assert get_item_ids(response["items"]) == site.read_user_list("viewer", "films")["items"]
    assert "f155" not in get_item_ids(response["items"])
    assert site.get_json("visitor", item="unknown", domain="films")["source"] == "popular"


def test_explanation_signals_sum_to_score_and_cite_history_items(site, new_films):
    response = get_films_for_ana(site, why="true", size=3)
    history = get_item_ids(site.get_json("history", user="ana")["entries"])
    for entry in response["items"]:
        assert sum(entry["why"]["signals"].values()) == pytest.approx(entry["score"], abs=0.001)
    for entry in (*response["items"], response["new"][0]):
        assert set() < set(get_item_ids(entry["why"]["history"])) <= set(history)
    related = site.get_json("related", item="f1", why="true", size=3)["items"]
    assert all(entry["why"]["signals"] for entry in related)


def test_explanations_cite_only_liked_items(site, new_films):
    stars = {"f1": 1, "f2": 3, "f3": 2, "f4": 3, "f100": 5}
    site.publish_ratings(
        *({"user_id": "critic", "item_id": item, "rating": rating} for item, rating in stars.items())
    ).wait_until_idle()
    response = site.get_json("user", user="critic", domain="films", size=100, why="true")
    reasons = [entry["why"] for entry in response["items"] + response["new"]]
    assert {title for why in reasons for title in re.findall("“(.*)”", why["text"])} == {site.items["f100"].title}
    assert {source["item_id"] for why in reasons for source in why["history"]} == {"f100"}
    assert site.get_json("popular", domain="films", why="true")["items"][0]["why"]["text"].startswith(
        ("Popular", "Trend")
    )


def test_deleted_item_is_absent_from_every_response(site):
    item = {"item_id": "doomed", "domain": "books", "title": "Doomed", "categories": ["rare"]}
    site.publish_items(item).publish_ratings({"user_id": "mourner", "item_id": "doomed"}).wait_until_idle()
    assert get_item_ids(site.get_json("user", user="ana", domain="books", category="rare")["items"]) == ["doomed"]
    site.publish_items({"item_id": "doomed", "op": "delete"}).wait_until_idle()
    response = site.get_json("user", user="ana", domain="books", category="rare")
    assert response["items"] == response["new"] == site.get_json("search", text="doomed")["items"] == []
    assert site.get_json("history", user="mourner") == {"entries": [], "total": 0, "unknown": 1}
    assert site.send_request("/v1/related?item=doomed")[0] == 404


def test_filters_and_search_reflect_item_edit(site):
    for word in ("first", "second", "first"):
        site.publish_items(
            {"item_id": "edited", "domain": "books", "title": f"{word} draft", "type": word}
        ).wait_until_idle()
        for query_word in ("first", "second"):
            expected = ["edited"] if query_word == word else []
            assert get_item_ids(site.get_json("popular", domain="books", type=query_word)["items"]) == expected
            assert get_item_ids(site.get_json("search", text=f"{query_word.upper()} DR")["items"]) == expected


@pytest.mark.parametrize("raw_id", ["a/b/../c", "..", "用户 ü", "a+b&c=d#e%2F", "007", "null", "{a}:b"])
def test_ids_may_contain_special_characters(site, raw_id):
    assert site.send_request("/v1/demo/items", {"item_id": raw_id, "domain": "books", "new": False})[0] == 200
    assert site.send_request("/v1/demo/ratings", {"user_id": raw_id, "item_id": raw_id, "rating": 4.1})[0] == 200
    site.wait_until_idle()
    assert [(entry["item_id"], entry["rating"]) for entry in site.get_json("history", user=raw_id)["entries"]] == [
        (raw_id, 4.1)
    ]
    assert len(site.get_json("related", item=raw_id)["items"]) == 30


def test_pages_concatenate_to_full_list(site):
    parameters = {"domain": ["films", "books"], "max_per_author": 3, "new_share": 0.1}
    pages = [
        get_item_ids(site.get_json("user", user="ana", size=25, offset=offset, **parameters)["items"])
        for offset in (0, 25, 50)
    ]
    full_list = site.get_json("user", user="ana", size=75, **parameters)
    assert [item for page in pages for item in page] == get_item_ids(full_list["items"])
    assert (full_list["domain"], {entry["domain"] for entry in full_list["items"]}) == (None, {"films", "books"})
    assert get_films_for_ana(site, offset=1000)["items"] == []


def test_filter_as_json_string_equals_filter_as_object(site):
    site.publish_items({"op": "patch", "item_id": "f190", "attributes": {"rarity": 1}}).wait_until_idle()
    rare = {"rarity": {"$gte": 1}}
    (entry,) = get_films_for_ana(site, filter=json.dumps(rare))["items"]
    assert (entry["item_id"], entry["attributes"]) == ("f190", {"rarity": 1})
    assert site.send_request("/v1/user", {"user": "ana", "domain": "films", "filter": rare})[1]["items"] == [entry]


def test_session_items_are_ranked_like_stored_views(site):
    site.publish_ratings({"user_id": "browser", "item_id": "b151"}).wait_until_idle()
    before = site.get_json("user", user="browser", domain="films", item=["f101", "f102"])
    assert get_item_ids(before["items"]) != site.read_user_list("browser", "films")["items"]
    assert not {"f101", "f102"} & set(get_item_ids(before["items"]))
    for item in ("f101", "f102"):
        site.publish_ratings({"user_id": "browser", "item_id": item}).wait_until_idle()
    after = site.get_json("user", user="browser", domain="films", item=["f101", "f102"])
    assert get_item_ids(after["items"]) == site.read_user_list("browser", "films")["items"]
    assert {site.items[item].categories[0] for item in get_item_ids(before["items"])[:3]} <= {"history", "cooking"}


def test_related_list_excludes_user_history(site):
    history_ids = get_item_ids(site.get_json("history", user="ana")["entries"])
    assert set(history_ids) & set(get_item_ids(site.get_json("related", item=history_ids[0])["items"]))
    related_ids = get_item_ids(site.get_json("related", item=history_ids[0], user="ana")["items"])
    assert len(related_ids) == 30 and not set(history_ids) & set(related_ids)


def test_rank_orders_candidates_and_drops_only_removed_items(site):
    site.publish_items(
        {"op": "block", "item_id": "never-seen"}, {"item_id": "sold", "domain": "books", "available": False}
    )
    history_id = get_item_ids(site.wait_until_idle().get_json("history", user="ana")["entries"])[0]
    candidate_ids = ["x2", "f160", "never-seen", history_id, "sold", "x1", "f160"]
    response = site.get_json("rank", user="ana", item=candidate_ids, why="true")
    assert get_item_ids(response["items"]) == [history_id, "f160", "x2", "x1"]
    assert sum(response["items"][0]["why"]["signals"].values()) == pytest.approx(
        response["items"][0]["score"], rel=0.001
    )
    assert get_item_ids(site.get_json("rank", user="ana", item=candidate_ids, offset=1, size=2)["items"]) == [
        "f160",
        "x2",
    ]
    assert get_item_ids(
        site.get_json("rank", user="ana", item=candidate_ids, filter='{"domain": "films"}')["items"]
    ) == ["f160"]
    all_ids = [*site.items, *(f"x{n}" for n in range(400))]
    assert len(site.send_request("/v1/rank", {"item": all_ids})[1]["items"]) == 1000
    assert site.get_json("rank", user="ana")["items"] == []


def test_unrouted_errors_are_json_and_request_is_not_logged(site):
    assert site.send_request("/v1/user?user=private-id" + "x" * 9000)[0] == 414
    assert site.send_request("/v1/user/private-id")[0] == 404
    assert site.send_request("/v1/history", {"user": "private-id"})[0] == 405
    host, port = site.worker.address.split(":")
    with socket.create_connection((host, int(port)), 60) as connection:
        connection.sendall(b"GET /v1/user?user=private-id with spaces HTTP/1.1\r\n\r\n")
        head, _, body = connection.makefile("rb").read().partition(b"\r\n\r\n")
    assert b" 400 " in head and "Percent-encode" in json.loads(body)["error"]
    assert "private-id" not in site.worker.read_log()


def test_dead_letters_are_listed_with_reason(site):
    site.publish_ratings({"user_id": "ana", "item_id": "b1", "rating": "many"}).wait_until_idle()
    newest = site.get_json("dead-letters")["letters"][0]
    assert newest["topic"] == f"{site.prefix}.ratings"
    assert "'many' is not a number" in newest["reason"]
    assert json.loads(newest["value"])["rating"] == "many"


@pytest.mark.parametrize(
    ("path", "body", "expected_status", "cause"),
    [
        ("/v1/user?domain=films", None, 400, "`user`"),
        ("/v1/user?user=ana", None, 400, "Choose from books, films, lectures"),
        ("/v1/user?user=ana&domain=shoes", None, 404, "no such domain"),
        ("/v1/user?user=ana&list=boks", None, 404, "Did you mean books?"),
        ("/v1/user?user=ana&list=books&domain=films", None, 400, "only on books"),
        ("/v1/popular?domain=films&filter={", None, 400, "not JSON"),
        ("/v1/popular", {"domain": "films", "filter": "[" * 5000}, 400, "not JSON"),
        ("/v1/popular", {"domain": "films", "filter": {"langauge": "en"}}, 400, "Did you mean language?"),
        ("/v1/popular", {"domain": "films", "filter": {"type": {"$nee": "x"}}}, 400, "Did you mean $ne?"),
        ("/v1/rank", {"item": ["x"] * 1001}, 400, "<= 1000"),
        ("/v1/user?user=ana&user=bo", None, 400, "user"),
        ("/v1/user?user=%ff", None, 400, "utf-8"),
        ("/v1/user?user=ana&sise=3", None, 400, "sise"),
        ("/v1/user?user=ana&size=101", None, 400, "<= 100"),
        ("/v1/user?user=ana&new_share=nan", None, 400, "new_share"),
        ("/v1/user", {"user": "ana", "exclude": ["x"] * 1001}, 400, "<= 1000"),
        ("/v1/user", {"user": "\ud800"}, 400, "openapi.json"),
        ("/v1/user", b"{", 400, "openapi.json"),
        ("/v1/user", {"user": "x" * MAX_BODY_BYTES}, 413, "larger"),
        ("/v1/demo/ratings", {"user_id": "ana"}, 400, "item_id is missing"),
        ("/v1/demo/items", {"item_id": "x", "domain": "No Good"}, 400, "lower-case"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_request_returns_status_and_cause(site, path, body, expected_status, cause):
    actual_status, response = site.send_request(path, body)
    assert actual_status == expected_status
    assert cause in response["error"]


def test_every_operation_matches_its_openapi_schema(site):
    _, description = site.send_request("/v1/openapi.json")
    validate(description)
    list_parameters = {"domain": "films", "why": "true"}
    examples = {
        "user": list_parameters | {"user": "ana"},
        "visitor": list_parameters,
        "popular": list_parameters,
        "related": {"item": "f1", "why": "true"},
        "bought-together": {"item": ["f1", "f2"], "why": "true"},
        "rank": {"user": "ana", "item": ["f1", "unknown"], "why": "true"},
        "history": {"user": "ana"},
        "impressions": {"user": "ana"},
        "profile": {"user": "ana"},
        "item": {"item": "f1"},
        "search": {"text": "comets"},
        "demo/ratings": {"user_id": "described", "item_id": "f1"},
        "demo/items": {"item_id": "described", "op": "delete"},
    }
    for path, operations in description["paths"].items():
        route = path.removeprefix("/v1/")
        example = examples.get(route, {})
        for method, operation in operations.items():
            body = example | ({"why": True} if "why" in example else {})
            status, response = (
                (200, site.get_json(route, **example)) if method == "get" else site.send_request(path, body)
            )
            assert status == 200
            schema = operation["responses"]["200"]["content"]["application/json"]["schema"]
            jsonschema.validate(response, schema | {"components": description["components"]})


def test_bought_together_takes_an_item_or_a_cart(site):
    site.publish_items(*({"item_id": f"part-{n}", "domain": "books", "new": False} for n in range(3)))
    orders = ({"user_id": f"builder-{n}", "items": ["part-0", "part-1", "part-2"]} for n in range(2))
    site.publish_ratings(*orders).wait_until_idle()
    stored_ids = site.read_json("item:part-0")["bought_together"]
    assert get_item_ids(site.get_json("bought-together", item="part-0")["items"]) == stored_ids
    assert sorted(stored_ids) == ["part-1", "part-2"]
    (entry,) = site.get_json("bought-together", item=["part-0", "unknown", "part-1"], why="true")["items"]
    assert (entry["item_id"], entry["why"]["signals"]) == ("part-2", {"bought_together": pytest.approx(entry["score"])})
    assert site.send_request("/v1/bought-together?item=unknown")[0] == 404
