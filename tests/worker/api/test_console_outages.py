"""The console's messages during failures of Kafka, Redis, the model or the worker."""

import shutil
import signal
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from tests.support.browser import launch_chromium, navigate_to, open_console
from tests.support.site import Site

pytestmark = pytest.mark.slow


@contextmanager
def suspend_process(child):
    child.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        child.process.send_signal(signal.SIGCONT)


def test_console_reports_each_outage_and_recovers(start_kafka, start_redis, model_directory, prefix, tmp_path):
    broker = start_kafka()
    redis = start_redis()
    model = shutil.copytree(model_directory, tmp_path / "model")
    with (
        Site(tmp_path, broker.address, redis.url, prefix, model, session_seconds=60) as site,
        launch_chromium() as browser,
        open_console(browser, site.start()) as page,
    ):
        health, problems, notice = (page.locator(selector) for selector in ("#health", "#problems", "#notice"))
        like_button = page.locator("#items").get_by_role("button", name="Like").last
        navigate_to(page, site, user="ana")
        expect(page.locator("#history li")).to_have_count(3)

        with suspend_process(broker.child):
            expect(problems).to_contain_text(f"Kafka at {broker.address}")
            expect(health).to_have_text("Not ready")
            like_button.click()
            expect(notice).to_contain_text("failed. Kafka")
        expect(health).to_have_text("Ready")
        expect(notice).to_be_in_viewport(ratio=1)  # the notice survives re-rendering
        like_button.click()
        expect(page.locator("#history li")).to_have_count(4)

        with suspend_process(site.worker):
            expect(health).to_have_text("Slow to answer")
        expect(health).to_have_text("Ready")

        (model / "2").mkdir()
        (model / "current").write_text("2")
        expect(problems).to_contain_text("A new model was refused, and version 1 keeps serving.")

        broker.kill()
        expect(problems).to_contain_text("Kafka")
        redis.stop()
        expect(problems).to_contain_text("Redis")
        expect(page.locator("#stale")).to_contain_text("out of date")
        site.worker.kill()
        expect(problems).to_have_text("The worker cannot be reached. Is it running?")
        navigate_to(page, site, user="someone else")
        expect(page.locator("#view")).to_have_text("The look-up failedThe worker cannot be reached. Is it running?")
