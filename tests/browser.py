"""Headless Chromium on local files. Use it with `from tests.browser import browser`."""

import os
import shutil

import pytest

FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]
LAPTOP, PHONE = 1366, 375

_FAULTS = """
const faults = [], page = document.documentElement;
if (page.scrollWidth > page.clientWidth) faults.push("the page scrolls sideways");
if (document.querySelector("script, iframe, object, img, a[href], [src], [onerror]"))
    faults.push("the page has an element that runs or loads something");
for (const entry of performance.getEntriesByType("resource")) faults.push("loads " + entry.name);
const ids = [...document.querySelectorAll("[id]")].map(element => element.id);
if (new Set(ids).size < ids.length) faults.push("an id is used twice");
for (const svg of document.querySelectorAll("figure > svg")) {
    const frame = svg.getBoundingClientRect();
    const texts = [...svg.querySelectorAll("text")];
    const boxes = texts.map(text => text.getBoundingClientRect());
    boxes.forEach((a, i) => {
        const what = `${svg.parentNode.id}: '${texts[i].textContent}'`;
        if (Math.min(a.height, texts[i].textContent.length > 4 ? a.width : 99) < 10)
            faults.push(what + " is too small");
        if (a.left < frame.left - 2 || a.right > frame.right + 2 || a.top < frame.top - 2
            || a.bottom > frame.bottom + 2) faults.push(what + " is cut off");
        if (boxes.slice(0, i).some(b => a.left < b.right - 2 && b.left < a.right - 2
            && a.top < b.bottom - 3 && b.top < a.bottom - 3)) faults.push(what + " overlaps");
    });
}
return faults;
"""


class Browser:
    def __init__(self, driver):
        self.driver = driver

    def _resize(self, width, height):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)

    def open(self, path, width=LAPTOP):
        self._resize(width, 768)
        self.driver.get(path.resolve().as_uri())
        return self

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
        return self.driver.execute_script(script, selector)

    def faults(self):
        """What makes the open page hard to read, or not self-contained."""
        errors = [entry["message"] for entry in self.driver.get_log("browser")]
        return errors + self.driver.execute_script(_FAULTS)

    def screenshot(self, path):
        """Of the whole page."""
        script = "return [innerWidth, document.documentElement.scrollHeight]"
        self._resize(*self.driver.execute_script(script))
        self.driver.save_screenshot(str(path))


def start(profile):
    """None where Chromium or its driver is not on PATH."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium or not (chromedriver := shutil.which("chromedriver")):
        return None
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0  # Root cannot start it in a sandbox.
    for flag in [*FLAGS, f"--user-data-dir={profile}", *["--no-sandbox"] * as_root]:
        options.add_argument(flag)
    return Browser(webdriver.Chrome(options, webdriver.ChromeService(chromedriver)))


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not (started := start(tmp_path_factory.mktemp("chromium"))):
        pytest.skip("chromium and chromedriver are not on PATH")
    yield started
    started.driver.quit()
