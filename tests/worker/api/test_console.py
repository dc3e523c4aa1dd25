"""The console in headless Chromium, on a real worker."""

import re
import uuid

import msgspec
import pytest
from playwright.sync_api import expect

from tests.support.browser import launch_chromium, navigate_to, open_console
from tests.support.site import Site
from warmstart.ranking.impressions.lift import Estimate
from warmstart.schemas.times import get_current_time_ms
from warmstart.worker.impressions.experiment_results import Result, Results
from warmstart.worker.impressions.objective_outcomes import Outcome

MARKUP = '<img src=x onerror="window.injected = true"><b>bold</b>'
PHONE_OPTIONS = {"viewport": {"width": 375, "height": 667}, "is_mobile": True, "has_touch": True}
SETTINGS_TOML = """
[lists.home]
domains = ["books", "films"]
pin = ["f11"]

[lists.rail.variants.control]
share = 0.5
ranker = "trending"
"""


@pytest.fixture(scope="module")
def site(kafka, redis_url, model_directory, tmp_path_factory):
    """A dedicated site, because these tests create trending items and need a named list."""
    directory = tmp_path_factory.mktemp("console")
    (directory / "warmstart.toml").write_text(SETTINGS_TOML)
    with Site(directory, kafka, redis_url, f"console-{uuid.uuid4().hex[:10]}", model_directory) as stack:
        yield stack.start()


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as instance:
        yield instance


@pytest.fixture
def page(browser, site):
    with open_console(browser, site) as page:
        yield page


def submit_search(page, text):
    page.get_by_label("Find a user or an item").fill(text)
    page.keyboard.press("Enter")
    expect(page.locator("h2")).to_contain_text("Results for")


def test_home_view_shows_metrics_recent_users_and_trending_items(page, site):
    site.publish_ratings(*({"user_id": f"fan-{n}", "item_id": "l77"} for n in range(25))).wait_until_idle()
    events = site.worker.get_metric("warmstart_events_total")
    expect(page.locator("#health")).to_have_text("Ready")
    expect(page.locator("#throughput small")).to_have_text(f"{events:,.0f} since the start")
    expect(page.locator("#lag b")).to_have_text("0 events")
    expect(page.locator("#delay b")).to_have_text(re.compile(r"≤ [0-9.]+ m?s"))
    expect(page.locator("#age b")).to_have_text("Up to date")
    expect(page.locator("#model")).to_contain_text("version 1")
    expect(page.locator("#trending li").first).to_contain_text(f"{site.items['l77'].title}lectures · about 25 likes")
    expect(page.locator("#items li").first).not_to_contain_text(re.compile(r"\d\.\d"), use_inner_text=True)
    page.get_by_role("link", name="lectures", exact=True).click()
    expect(page.locator("#items li").first).to_contain_text(f"{site.items['l77'].title}Trending today")
    page.locator("#users").get_by_role("link", name="fan-").first.click()
    expect(page.locator("#history a")).to_have_text([site.items["l77"].title])


def test_user_lists_show_explanations_and_optional_scores(page, site):
    submit_search(page, " ANA ")
    page.locator("#users").get_by_role("link", name="ana", exact=True).click()
    expect(page.locator("#history li")).to_have_count(3)
    page.get_by_role("link", name="films", exact=True).click()
    stored = site.wait_until_idle().read_user_list("ana", "films")["items"][:10]
    expect(page.locator("#items a")).to_have_text([site.items[item_id].title for item_id in stored])
    liked_pattern = "|".join(map(re.escape, page.locator("#history a").all_inner_texts()))
    expect(page.locator("#items small").first).to_have_text(re.compile(f"^[A-Z][a-z ]+ “({liked_pattern})”[a-z ]*$"))
    expect(page.locator("#items .scores").first).to_be_hidden()
    page.get_by_label("Show the scores").check()
    expect(page.locator("#items").get_by_text(re.compile(r"^score [0-9.]+: [a-z ]+ [0-9.]+")).first).to_be_visible()

    page.get_by_role("link", name="home", exact=True).click()
    expect(page.locator("#items li").first).to_contain_text("Chasing CometsfilmsPinned")


def test_user_view_shows_profile_and_merged_ids(page, site):
    profile = {"op": "profile", "user_id": "bea", "interests": ["cooking"], "attributes": {"region": "uk"}}
    site.publish_ratings(profile, {"op": "merge", "user_id": "bea", "from": "visitor-bea"}).wait_until_idle()
    navigate_to(page, site, user="visitor-bea")
    page.locator("#view p").get_by_role("link", name="bea", exact=True).click()
    expect(page.locator("h2")).to_have_text("bea")
    expect(page.locator("#profile dd")).to_have_text(["cooking", "uk"])
    expect(page.locator("#merged li")).to_have_text(["visitor-bea"])
    expect(page.locator("#items small").first).to_have_text("For your interest in cooking")


def test_results_show_the_objective_per_user(page):
    take_rate = Estimate(0.5)
    conversions = Outcome(80, Estimate(0.4, 0.34, 0.47), Estimate(1, 0.4, 1.9), "better")
    value = Outcome(2000, Estimate(10, 8.4, 11.9))
    result = Result("home", "shop", 200, 400, 200, take_rate, verdict="better", conversions=conversions, value=value)
    body = msgspec.json.encode(Results(0, 1, 1, [result], "purchase"))
    page.route("**/v1/results*", lambda route: route.fulfill(body=body, content_type="application/json"))
    page.get_by_role("link", name="Results").click()
    cells = page.get_by_role("row", name="shop").get_by_role("cell")
    expect(cells).to_contain_text(["shop", "better", "0.34 to 0.47", "+100%", "8.4 to 11.9", "50%", "200"])


def test_impressions_appear_in_user_view_and_results(page, site):
    for variant, conversion_count in (("control", 40), ("default", 80)):
        for n in range(100):
            user = {"user_id": f"{variant}-{n}", "timestamp": get_current_time_ms() - 60_000}
            site.publish_ratings(
                user | {"op": "impression", "items": ["b30", "b31"], "list": "rail", "variant": variant}
            )
            if n < conversion_count:
                site.publish_ratings({"user_id": user["user_id"], "item_id": "b31"})
    site.wait_until_idle()
    page.get_by_role("link", name="Results").click()
    cells = page.get_by_role("row", name="default").get_by_role("cell")
    expect(cells).to_contain_text(["default", "better", "+100%", "80%", "100", "100"])

    submit_search(page, "default-99")  # this user has an impression but no other event
    page.locator("#users a").click()
    page.get_by_role("link", name="rail", exact=True).click()
    expect(page.locator(".view-heading .badge")).to_have_text(
        f"variant {site.get_json('user', user='default-99', list='rail')['variant']}"
    )
    page.get_by_text("2 items, none taken").click()
    site.publish_ratings({"user_id": "default-99", "item_id": "b30"}).flush()
    expect(page.locator(".impression-item", has_text=site.items["b30"].title).get_by_text("taken")).to_be_visible()


def test_unknown_user_or_item_shows_alert(page, site):
    site.publish_ratings({"user_id": "gone", "item_id": "b1"}).wait_until_idle().publish_ratings(
        {"op": "forget", "user_id": "gone"}
    ).wait_until_idle()
    for user in ("gone", "Chasing Comets", "ana "):
        navigate_to(page, site, user=user)
        expect(page.get_by_role("alert")).to_contain_text(f"There is no user “{user}”")
        expect(page.locator("#history")).to_have_count(0)
    expect(page.locator("#users a")).to_have_text(["ana"])
    navigate_to(page, site, item="missing")
    expect(page.get_by_role("alert")).to_contain_text("There is no item “missing”")

    navigate_to(page, site, user="ana")
    expect(page.locator("#history li")).to_have_count(3)
    navigate_to(page, site, user="語" * 1000)
    expect(page.get_by_role("alert")).to_contain_text("too long")
    expect(page.locator("#history")).to_have_count(0)


def test_search_shows_total_and_paginates(page, site):
    submit_search(page, "intro")
    total = site.get_json("search", text="intro")["total"]
    expect(page.locator(".pager span")).to_have_text(f"1 to 20 of {total}")
    first_page = page.locator("#item-matches small").all_inner_texts()
    page.get_by_role("link", name="More").click()
    expect(page.locator(".pager span")).to_have_text(f"21 to 40 of {total}")
    assert len({*first_page, *page.locator("#item-matches small").all_inner_texts()}) == 40


def test_item_view_shows_attributes_next_items_and_block(page, site):
    site.publish_items(
        {"item_id": "cafe", "domain": "books", "title": "Café", "new": False, "attributes": {"price": 9.5}}
    )
    for n in range(3):
        site.publish_ratings(
            *(
                {"user_id": f"guest-{n}", "item_id": item, "timestamp": f"2026-12-01T10:0{m}Z"}
                for m, item in enumerate(["cafe", "b7"])
            )
        )
    site.wait_until_idle()
    submit_search(page, "cafe ")
    page.locator("#item-matches").get_by_role("link", name="Café").click()
    expect(page.locator("#attributes")).to_contain_text("price9.5")
    expect(page.locator("#next li").first).to_contain_text(f"{site.items['b7'].title}People go on to this afterwards")
    expect(page.locator("#items a").first).to_have_attribute("title", site.read_json("item:cafe")["items"][0])
    site.publish_items({"op": "block", "item_id": "cafe"}).flush()
    expect(page.get_by_role("alert")).to_contain_text("This item is blocked")


def test_double_click_publishes_one_event(page, site):
    posted_events = []
    page.on("request", lambda request: request.method == "POST" and posted_events.append(request.post_data_json))
    navigate_to(page, site, user="clicker")
    page.get_by_role("link", name="Start this user").click()
    expect(page.locator("#items h3")).to_contain_text("Popular")
    title = page.locator("#items a").first.inner_text()
    page.get_by_role("button", name=f"Like {title}", exact=True).dblclick(delay=100)
    expect(page.locator("#history a")).to_have_text([title])
    expect(page.locator("#items h3")).to_have_text("Recommended")

    page.get_by_label("Title", exact=True).fill("Typed in the Console")
    page.get_by_role("button", name="Send through Kafka").dblclick(delay=100)
    expect(page.locator("#new")).to_contain_text("Typed in the Console")
    assert ["rating" in event for event in posted_events] == [True, False]


def test_keyboard_focus_is_preserved_when_lists_change(page, site):
    site.publish_ratings({"user_id": "typist", "item_id": "b2"}).wait_until_idle()
    navigate_to(page, site, user="typist")
    tab = page.get_by_role("link", name="films", exact=True)
    expect(page.locator("#history li")).to_have_count(1)
    tab.press("Enter")
    site.publish_ratings({"user_id": "typist", "item_id": "b150"}).flush()
    expect(page.locator("#history li")).to_have_count(2)
    expect(tab).to_have_attribute("aria-current", "page")
    expect(tab).to_be_focused()

    page.locator("#items li").nth(2).get_by_role("button", name="Dislike").press("Enter")
    expect(page.locator("#history li")).to_have_count(3)
    expect(page.locator("#items li").nth(2).get_by_role("link")).to_be_focused()


def test_phone_layout_has_large_touch_targets_and_scrolls_to_title(browser, site):
    with open_console(browser, site, **PHONE_OPTIONS) as page:
        navigate_to(page, site, user="ana")
        expect(page.locator("#items button")).to_have_count(20)
        heights = page.locator("button:visible, nav a").evaluate_all("nodes => nodes.map(node => node.offsetHeight)")
        assert min(heights) >= 44
        assert page.evaluate("document.documentElement.scrollWidth") == 375
        last_link = page.locator("#items a").last
        title = last_link.inner_text()
        last_link.tap()
        expect(page.locator("h2")).to_have_text(title)
        expect(page.locator("h2")).to_be_in_viewport(ratio=1)


def test_markup_in_user_data_is_rendered_as_text(page, site):
    record = {"item_id": MARKUP, "domain": "books", "title": MARKUP, "authors": [MARKUP], "new": False}
    site.publish_items(record | {"attributes": {"note": MARKUP}})
    site.publish_ratings({"user_id": MARKUP, "item_id": MARKUP}, {"user_id": "u", "item_id": "b1", "rating": MARKUP})
    site.publish_ratings({"op": "profile", "user_id": MARKUP, "interests": [MARKUP]}).wait_until_idle()
    page.reload()
    expect(page.locator("#dead-letters")).to_contain_text("<b>bold</b>")
    expect(page.locator("#dead-letters")).to_contain_text("is not a number")
    expect(page.locator("#dead-letter-count b")).to_have_text(str(len(site.read_dead_letters())))
    for link, section in (("#users a", "#profile"), ("#history a", "#attributes")):
        page.locator(link, has_text=MARKUP).click()
        expect(page.locator(section)).to_contain_text(MARKUP)
        expect(page.locator("h2")).to_have_text(MARKUP)
        assert page.locator("img, #view b, #dead-letters b").count() == 0
    assert page.evaluate("window.injected") is None
