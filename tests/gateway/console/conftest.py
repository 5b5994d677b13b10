import pytest
from playwright.sync_api import expect

pytest.register_assert_rewrite("tests.gateway.console.driver")

from tests.gateway.console.driver import CHROMIUM, Console, open_browser  # noqa: E402
from tests.harness import PATIENCE_SECONDS  # noqa: E402

expect.set_options(timeout=PATIENCE_SECONDS * 1000)


@pytest.fixture(scope="package")
def browser(tmp_path_factory):
    """Playwright's asyncio loop lives in this thread, so it ends before any Trio test begins."""
    if CHROMIUM is None:
        pytest.skip("the console's tests need `chromium` on PATH")
    with open_browser(tmp_path_factory.mktemp("browser")) as browser:
        yield browser


@pytest.fixture
def console(browser, world):
    """The test fails if any of its pages logs an error, or asks another site for anything."""
    console = Console(browser, world)
    yield console
    console.close()
    assert console.problems == []
