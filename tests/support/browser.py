"""Headless Chromium."""

import contextlib


@contextlib.contextmanager
def chromium(executable):
    """A page, with the lists of its errors and of its requests as attributes."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable)
        page = browser.new_page(viewport={"width": 1400, "height": 900})
        page.errors, page.requests = [], []
        page.on("pageerror", lambda error: page.errors.append(error))
        page.on("request", lambda request: page.requests.append(request.url))
        yield page
        browser.close()
