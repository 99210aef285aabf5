"""A real browser: the system's Chromium, driven by Playwright. It can reach loopback only."""

import shutil
from contextlib import contextmanager

from testkit.needs import missing

_PROGRAMS = ("chromium", "chromium-browser", "google-chrome")
_LOOPBACK_ONLY = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    program = next(filter(None, map(shutil.which, _PROGRAMS)), None)
    if program is None:
        missing("Chromium is not on PATH (apt-get install chromium)")
    with sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=program, args=[_LOOPBACK_ONLY, "--no-proxy-server"]
        )
        try:
            yield browser
        finally:
            browser.close()


class Tab:
    """A Playwright `page`, with the URLs that it asked for and whatever went wrong in it."""

    def __init__(self, browser, **context):
        self.page = browser.new_page(**{"viewport": {"width": 1280, "height": 900}, **context})
        self.page.set_default_timeout(60_000)
        self.requests = []
        self.problems = []
        self.page.on("request", lambda request: self.requests.append(request.url))
        self.page.on("pageerror", lambda error: self.problems.append(str(error)))
        self.page.on("console", self._on_console)
        self.page.on("dialog", self._on_dialog)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.page.close()

    def overflows(self):
        """Whether the page as a whole scrolls sideways."""
        return self.page.evaluate("document.documentElement.scrollWidth > window.innerWidth")

    def _on_console(self, message):
        if message.type == "error":
            self.problems.append(message.text)

    def _on_dialog(self, dialog):
        self.problems.append(f"a script opened a dialog: {dialog.message}")
        dialog.dismiss()
