"""Helpers that open the console in headless Chromium."""

import shutil
from contextlib import contextmanager
from urllib.parse import urlencode

from playwright.sync_api import expect, sync_playwright

from tests.support.servers import require_program

expect.set_options(timeout=30_000)


@contextmanager
def launch_chromium():
    path = shutil.which("chromium-browser") or shutil.which("google-chrome") or require_program("chromium")
    with sync_playwright() as playwright:  # Playwright also disables the browser's background networking
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@contextmanager
def open_console(browser, site, **device):
    """Yield a page with the console open, then assert that it raised no error and contacted no other host."""
    errors = []
    with browser.new_page(**device) as page:
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: request.url.startswith(site.url) or errors.append(request.url))
        page.goto(site.url)
        yield page
    assert errors == []


def navigate_to(page, site, **fragment_parameters):
    page.goto(f"{site.url}/#{urlencode(fragment_parameters)}")
