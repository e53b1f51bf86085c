import os
import shutil
from contextlib import contextmanager

import pytest

from tests.api.support import run_test_server

# These tests require the programs that scripts/test-tools installs.
collect_ignore_glob = [] if "STRICTSERVE_TEST_TOOLS" in os.environ else ["test_*.py"]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def open_playground(browser):
    from playwright.sync_api import expect

    @contextmanager
    def open_playground(pipeline, access=None, **options):
        """Yield the page, then assert that there were no script errors, CSP violations or external requests."""
        errors, urls = [], []
        with run_test_server(pipeline, access) as http, browser.new_context(**options) as context:
            page = context.new_page()
            page.on("pageerror", lambda error: errors.append(error))
            page.on("dialog", lambda dialog: errors.append(dialog))
            page.on("console", lambda message: "Failed to load resource" in message.text or errors.append(message.text))
            page.on("request", lambda request: urls.append(request.url))
            page.goto(str(http.base_url))
            if access is None:
                expect(page.locator("#grammar")).to_contain_text("root ::=")
            yield page
        assert errors == []
        assert all(url.startswith(str(http.base_url)) for url in urls)

    return open_playground
