"""The page, in a real browser."""

import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.proxy import Proxy, ProxyType
from selenium.webdriver.support.ui import Select

from tests.serving.live_server import eventually, running_server

pytestmark = pytest.mark.skipif(not shutil.which("chromedriver"), reason="needs chromedriver")

FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
--disable-component-update --disable-sync --disable-dev-shm-usage --no-proxy-server""".split()
KEY = "a-key-for-the-page"


def open_browser():
    options = webdriver.ChromeOptions()
    for flag in FLAGS + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    options.proxy = Proxy({"proxyType": ProxyType.DIRECT})
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    return webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))


def resize(browser, width, height=800):
    metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 500}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)


@pytest.fixture(scope="module")
def browser():
    with open_browser() as opened:
        yield opened


@pytest.fixture(scope="module")
def served(demo, tiny):
    with running_server(None, "--model", f"demo={demo}", "--model", f"tiny={tiny}") as server:
        yield server


class Page:
    def __init__(self, browser, server):
        self.browser = browser
        resize(browser, 1200)
        browser.get(f"http://{server.http_address}/")

    def __call__(self, selector):
        return self.browser.find_element("css selector", selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
        return self.browser.execute_script(script, selector)

    def shows(self, selector, text):
        eventually(lambda: text in "".join(self.texts(selector)), f"{text} in {selector}")

    def press(self, *keys):
        ActionChains(self.browser).send_keys(*keys).perform()


@pytest.fixture
def page(browser, served):
    browser.get_log("browser")
    opened = Page(browser, served)
    opened.shows("#model", "demo (en → fr)")
    return opened


def test_typing_gives_a_translation_with_alternatives_attention_and_timings(page):
    page.press("I like black cats.")
    page.shows("#translation", "J'aime les chats noirs.")
    assert len(page.texts("#alternatives button")) == 3
    assert "decoding" in page("#timings").text
    assert "black" in page.texts("#maps thead th") and "chats" in page.texts("#maps tbody th")
    resources = "return performance.getEntriesByType('resource').map(e => e.name)"
    assert all("/v1/" in name for name in page.browser.execute_script(resources))
    assert page.browser.get_log("browser") == []


def test_the_keyboard_reaches_linked_words_and_alternatives(page):
    page.press("I like black cats.")
    page.shows("#translation", "chats noirs.")
    for _ in range(12):
        if page.browser.switch_to.active_element.text != "noirs":
            page.press(Keys.TAB)
    assert page.texts(".linked") == ["noirs", "black"]
    page.press(Keys.TAB * 3, Keys.ENTER)
    assert page("#translation").text == page.texts("#alternatives button span:first-child")[1]


def test_typed_text_stays_text(page):
    typed = '<img src=x onerror="document.title=1"> é <script>document.title=1</script> cats'
    page.press(typed)
    page.shows("#source", typed)
    page("summary").click()
    Select(page("[name=markup]")).select_by_visible_text("html")
    page("#go").click()
    page.shows("#translation", '<img src="x" onerror=')
    assert page.texts("main img, main script") == [] and page.browser.title == "rnnserve"


def test_it_picks_a_model_and_shows_an_error_plainly(page):
    Select(page("#model")).select_by_value("tiny")
    page("#text").send_keys("w3 w4")
    page.shows("#maps thead", "w3w4")
    page("summary").click()
    page("[name=beam]").send_keys("999")
    page.shows("#error", "past the limit of 32")
    assert page("#translation").text == ""


def test_it_fits_a_phone(page):
    resize(page.browser, 360)
    page.press("We are very happy to see you again, and I would like a cup of coffee today.")
    page.shows("#source", "today.")
    assert page.browser.execute_script("return document.documentElement.scrollWidth") == 360


def test_it_asks_for_a_key_and_says_when_the_server_is_gone(browser, demo):
    with running_server(demo, env={"RNNSERVE_API_KEYS": KEY}) as server:
        page = Page(browser, server)
        page.shows("#error", "needs an API key")
        page("#text").send_keys("I like cats.")
        page("#key").send_keys(KEY[:-1])
        page.shows("#error", "does not accept")
        page("#key").send_keys(KEY[-1])
        page.shows("#translation", "chats")
        assert not page("#error").is_displayed()
    page("#go").click()
    page.shows("#error", "does not answer")
