"""The host's Chromium, driven by Playwright."""

import os
import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.prepared import CACHE

SECONDS_MAX = 90
_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextmanager
def running_browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "the dashboard's tests need Chromium; run `make setup-tests`"
    expect.set_options(timeout=SECONDS_MAX * 1000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=_QUIET)
        yield browser
        browser.close()


@contextmanager
def new_page(browser):
    """In a profile of its own. `page.complaints` has its uncaught errors and its breaches of policy."""

    def note(message):
        if message.type == "error" and "Failed to load resource" not in message.text:
            page.complaints.append(message.text)

    with browser.new_context(viewport={"width": 1360, "height": 860}) as context:
        context.set_default_timeout(SECONDS_MAX * 1000)
        page = context.new_page()
        page.complaints = []
        page.on("console", note)
        page.on("pageerror", lambda error: page.complaints.append(error.stack))
        yield page


def sign_in(page, url, key):
    page.goto(f"{url}/dashboard")
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Sign out")).to_be_visible()


def picture(page, name):
    """With DASHBOARD_PICTURES set, saves the page in light and in dark, for a person to look at."""
    if os.environ.get("DASHBOARD_PICTURES"):
        for scheme in ("dark", "light"):
            page.emulate_media(color_scheme=scheme)
            page.screenshot(path=CACHE / "dashboard" / f"{name}-{scheme}.png", caret="initial")
