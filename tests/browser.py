"""Fixtures and functions for tests in headless Chromium. Import the fixtures by name."""

import io
import json
import os
import shutil
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import numpy as np
import pytest
from PIL import Image
from selenium.webdriver.support.ui import WebDriverWait

from planewise.paths import PROJECT_ROOT

CHROMIUM_FLAGS = [
    "headless",
    "disable-quic",
    "no-first-run",
    "disable-background-networking",
    "disable-component-update",
    "disable-sync",
    "enable-unsafe-swiftshader",
    "hide-scrollbars",
]
DESKTOP, PHONE = 1280, 390
BOOK = Path(os.environ.get("PLANEWISE_BOOK") or PROJECT_ROOT / "_book").resolve()


@pytest.fixture(scope="module")
def browser():
    """Yield a selenium driver that logs console messages and network requests."""
    from selenium import webdriver

    chromium = next(
        filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
    )
    driver = shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.fail("The browser tests need chromium and chromedriver on the PATH.", pytrace=False)
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in CHROMIUM_FLAGS + ["no-sandbox"] * is_root:
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield chrome


def open_url(browser, url, width=DESKTOP):
    """Clear the logs, and open `url` in a viewport of `width` pixels."""
    browser.get("about:blank")
    browser.get_log("browser"), browser.get_log("performance")
    metrics = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    browser.get(url)


def read_console_errors(browser):
    """Return new console errors, except for the favicon and Quarto's file:// modules."""

    def is_relevant(message):
        is_quarto_file = "file://" in message and "/quarto-html/" in message
        return (
            not (is_quarto_file and ("CORS" in message or "ERR_FAILED" in message))
            and "favicon.ico" not in message
        )

    return [
        entry["message"]
        for entry in browser.get_log("browser")
        if entry["level"] == "SEVERE" and is_relevant(entry["message"])
    ]


def read_external_requests(browser):
    """Return the URLs requested since the last call, except local files and 127.0.0.1."""
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    urls = [
        event["params"]["request"]["url"]
        for event in events
        if event["method"] == "Network.requestWillBeSent"
    ]
    return [
        url
        for url in urls
        if not url.startswith(("file:", "data:", "blob:", "about:", "http://127.0.0.1:"))
    ]


@contextmanager
def serve_directory(directory):
    """Serve `directory` on 127.0.0.1, and yield its base URL."""

    class SilentRequestHandler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SilentRequestHandler, directory=directory)
    ) as server:
        Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.fixture
def open_widget(browser, tmp_path):
    """Yield a function that opens a widget. Assert afterwards that no error or request occurred."""

    def load_widget(widget):
        widget.save(tmp_path / "widget.html")
        assert (tmp_path / "widget.html").stat().st_size < 5e6
        open_url(browser, (tmp_path / "widget.html").as_uri())
        return WebDriverWait(browser, 60).until(
            lambda page: page.find_element("css selector", "[data-ready]")
        )

    yield load_widget
    assert read_console_errors(browser) == read_external_requests(browser) == []


def capture_screenshot(element):
    """Return a screenshot of `element` as an RGB array."""
    return np.asarray(Image.open(io.BytesIO(element.screenshot_as_png)).convert("RGB"), int)
