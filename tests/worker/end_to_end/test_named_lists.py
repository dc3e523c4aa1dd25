"""Tests named lists and the manual's recipes on one worker and a Redis Cluster. The last test restarts it."""

import json
import os
import re
import subprocess
import tomllib
from collections import Counter

import pytest
import redis

from tests.support import redis_servers
from tests.support.servers import ROOT, require_program
from tests.support.site import Site
from warmstart.demo.servers import PrivateRedis, find_free_port

RECIPES = dict(re.findall(r"^## (.*?)\n(.*?)(?=^## |\Z)", (ROOT / "docs/recipes.md").read_text(), re.M | re.S))
SETTINGS_TOML = """
[lists.cheap]
size = 5
filter = { price = { "$lte" = 20 }, min_age = { "$lte" = { "$user" = "age" } } }
pin = ["f3", "f4"]

[lists.lectures]
size = 7
filter = { language = "de" }
"""


def extract_code_blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)


def get_item_ids(response):
    return [entry["item_id"] if isinstance(entry, dict) else entry for entry in response["items"]]


@pytest.fixture(scope="module")
def site(real_kafka, model_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("named")
    (directory / "warmstart.toml").write_text(
        SETTINGS_TOML + "".join(extract_code_blocks("".join(RECIPES.values()), "toml"))
    )
    with PrivateRedis(directory / "redis", "--cluster-enabled", "yes", "--cluster-port", find_free_port()) as server:
        redis_servers.connect_admin(server).execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        redis_servers.wait_for_cluster(server)
        client = redis.RedisCluster.from_url(server.url)
        prefix = f"named-{find_free_port()}-{os.getpid()}"
        with Site(directory, real_kafka, server.url, prefix, model_directory, client) as stack:
            stack.publish_items(
                *(make_patch_event(f"f{n}", price=10 + n, min_age=12 if n % 2 else 18) for n in range(1, 13))
            )
            yield stack.publish_items({"item_id": "fresh", "domain": "books", "title": "Comets Again"}).start()


def make_patch_event(item, **attributes):
    return {"op": "patch", "item_id": item, "attributes": attributes}


def make_profile_event(user, **attributes):
    return {"op": "profile", "user_id": user, "attributes": attributes}


def run_recipe(site, recipe):
    """Run the shell blocks of `recipe`, and return the JSON values that they print."""
    require_program("curl"), require_program("redis-cli"), require_program("kcat")
    addresses = {"REDIS_URL": site.settings["redis"], "KAFKA": site.kafka, "API": site.url, "no_proxy": "*"}
    output = ""
    json_values = []
    for code in extract_code_blocks(RECIPES[recipe], "sh"):
        code = re.sub(r"warmstart(?=[:.])", site.prefix, code)
        output += subprocess.check_output(["sh", "-e"], input=code, text=True, env=os.environ | addresses, timeout=60)
        if "kcat" in code:
            site.wait_until_idle()
    while output := output.lstrip():
        value, end = json.JSONDecoder().raw_decode(output)
        json_values.append(value)
        output = output[end:]
    return json_values


def get_categories(site, items):
    return [site.items[item].categories[0] for item in items]


def test_recipe_home_feed(site):
    first_page, second_page = map(get_item_ids, run_recipe(site, "A home feed"))
    assert (first_page[0], first_page[9], len({*first_page, *second_page})) == ("l190", "fresh", 40)
    sample_items = [site.items[item] for item in first_page + second_page if item != "fresh"]
    assert {item.domain for item in sample_items} == {"books", "lectures"}
    assert max(Counter(author for item in sample_items for author in item.authors).values()) == 2
    assert get_categories(site, first_page[1:3]) == ["astronomy"] * 2


def test_recipe_because_you_watched(site):
    history, related = run_recipe(site, "Because you watched")
    assert len(history["entries"]) == 1
    assert [entry["domain"] for entry in related["items"]] == ["films"] * 10
    assert get_categories(site, get_item_ids(related)[:3]) == ["astronomy"] * 3


def test_recipe_trending_in_a_category(site):
    science, cooking = run_recipe(site, "Trending in a category")
    assert set(get_categories(site, get_item_ids(science))) == {"astronomy", "oceans"}
    assert get_categories(site, get_item_ids(cooking)) == ["cooking"] * 30
    assert {entry["domain"] for entry in cooking["items"]} == {"books", "films"}


def test_recipe_in_stock_and_in_my_region(site):
    assert [*map(get_item_ids, run_recipe(site, "In stock and in my region"))] == [["b2"]]
    assert get_item_ids(site.read_user_list("ana", "shop")) == get_item_ids(site.read_json("popular:shop")) == []


def test_recipe_buy_again(site):
    assert [*map(get_item_ids, run_recipe(site, "Buy again"))] == [["b170", "b160"]]


def test_recipe_product_page(site):
    stored, response = run_recipe(site, "A product page")
    assert stored["bought_together"] == get_item_ids(response) == ["b51"]
    assert response["items"][0]["why"]["text"].startswith("Bought together with")


def test_recipe_cart(site):
    assert [*map(get_item_ids, run_recipe(site, "The cart"))] == [["b63", "b62"]]


def test_recipe_up_next(site):
    stored, personalised = run_recipe(site, "Up next")
    assert stored["next"] == [entry["item_id"] for entry in site.get_json("related", item="l30")["next"]] != []
    assert "oceans" in get_categories(site, get_item_ids(personalised)) and "l30" not in get_item_ids(personalised)


def test_recipe_reranked_search(site):
    (item_ids,) = map(get_item_ids, run_recipe(site, "Reranked search"))
    assert (item_ids[0], item_ids[-1], len(item_ids)) == ("f2", "x1", 4)


def test_recipe_login(site):
    (item_ids,) = map(get_item_ids, run_recipe(site, "Login"))
    assert get_categories(site, item_ids[:3]) == ["music"] * 3 and "f126" not in item_ids


def test_api_response_matches_every_stored_list(site):
    site.publish_ratings(make_profile_event("ana", age=15, region="uk")).wait_until_idle()
    for name in ("books", "films", "lectures", "home", "cheap", "science", "again"):
        for response, stored in (
            (site.get_json("user", user="ana", list=name), site.read_user_list("ana", name)),
            (site.get_json("popular", list=name), site.read_json(f"popular:{name}")),
        ):
            assert (get_item_ids(response), [entry["item_id"] for entry in response["new"]]) == (
                stored["items"],
                stored["new"],
            )
            assert stored["scores"] == sorted(stored["scores"], reverse=True)
    assert set(json.loads(site.run_command("show", "user", "ana", "--json"))) > {"books", "home", "cheap"}


def test_domain_list_can_be_redefined(site):
    stored = get_item_ids(site.read_user_list("ana", "lectures"))
    assert [(site.items[item].domain, site.items[item].language) for item in stored] == [("lectures", "de")] * 7
    assert get_item_ids(site.get_json("user", user="ana", domain="lectures")) == stored
    feed = [
        site.items[item]
        for item in get_item_ids(site.get_json("user", user="ana", domain=["lectures", "films"], size=100))
    ]
    assert {item.language for item in feed if item.domain == "lectures"} == {"de"}


def test_profile_and_patch_update_stored_lists(site):
    def get_removal_version():
        return int(site.redis.hget(f"{site.prefix}:{{shared}}:state", "removal") or 0)

    site.publish_ratings(
        make_profile_event("flo", age=30), {"user_id": "flo", "item_id": "f3", "rating": 1}
    ).wait_until_idle()
    assert get_item_ids(site.read_user_list("flo", "cheap"))[0] == "f4" and "f3" not in get_item_ids(
        site.read_user_list("flo", "cheap")
    )
    site.publish_ratings(make_profile_event("flo", age=15)).wait_until_idle()
    assert set(get_item_ids(site.read_user_list("flo", "cheap"))) == {"f1", "f5", "f7", "f9"}
    initial_version = get_removal_version()
    site.publish_items(make_patch_event("f1", price=19)).wait_until_idle()
    assert get_removal_version() == initial_version
    site.publish_items(
        make_patch_event("f1", price=21), make_patch_event("f5", min_age=16), make_patch_event("f11", price=1)
    ).wait_until_idle()
    assert get_removal_version() > initial_version
    assert set(get_item_ids(site.read_user_list("flo", "cheap"))) == {"f7", "f9", "f11"}


def test_erasure_deletes_every_list(site):
    site.publish_ratings({"user_id": "gus", "item_id": "b1"}).wait_until_idle()
    assert len(site.scan_keys("{user:gus}:*")) == 8
    site.publish_ratings({"op": "forget", "user_id": "gus"}).wait_until_idle()
    assert site.scan_keys("{user:gus}:*") == []


def test_misspelt_attribute_stops_worker_before_any_write(site):
    output = site.run_command(
        "worker", "--http", f"127.0.0.1:{find_free_port()}", status=2, lists='{"x": {"filter": {"prise": 1}}}'
    )
    assert "prise" in output and "Did you mean price?" in output
    assert site.scan_keys("*:x") == []


def test_lists_removed_from_settings_are_deleted(site):
    home = site.read_user_list("ana", "home")["items"]
    site.stop_worker(site.worker)
    renamed = {"feed": tomllib.loads(*extract_code_blocks(RECIPES["A home feed"], "toml"))["lists"]["home"], "all": {}}
    site.worker = site.start_worker("--stored-lists", "feed,films", lists=json.dumps(renamed))
    site.wait_until_idle()
    assert {key.rpartition(":")[2] for key in site.scan_keys("{user:*}:*")} == {"feed", "films"}
    assert site.scan_keys("popular:*") == [f"popular:{name}" for name in ("all", "books", "feed", "films", "lectures")]
    assert site.read_user_list("ana", "feed")["items"] == home
    assert len(get_item_ids(site.get_json("user", user="ana", domain="books"))) == 30
