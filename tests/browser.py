"""Chromium for the tests that open pages."""

import os
import shutil
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec

import pytest


def skip_or_fail(reason):
    """Skip the test, or fail it where SIMSTUDY_REQUIRE_BROWSER is set."""
    if os.environ.get("SIMSTUDY_REQUIRE_BROWSER"):
        pytest.fail(f"{reason}, and SIMSTUDY_REQUIRE_BROWSER is set", pytrace=False)
    pytest.skip(reason, allow_module_level=True)


def require_module(name):
    """Import a module that browser tests need, such as `shiny` or `playwright.sync_api`."""
    package = name.partition(".")[0]
    if find_spec(package) is None:
        skip_or_fail(f"{package} is not installed")
    return import_module(name)


@contextmanager
def launch_chromium():
    """Yield a Playwright browser that runs the Chromium on PATH."""
    playwright = require_module("playwright.sync_api")
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if executable is None:
        skip_or_fail("Chromium is not installed")
    with (
        playwright.sync_playwright() as driver,
        driver.chromium.launch(executable_path=executable) as browser,
    ):
        yield browser
