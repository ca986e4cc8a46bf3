"""The page in a real browser. These skip without one, unless REQUIRE_BROWSER is set."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.select import Select
from selenium.webdriver.support.wait import WebDriverWait

import npu_emu as ne
from tests.accuracy.page.browser import chromium, set_screen
from tests.accuracy.page.samples import long_run, report_with, row, training

pytestmark = pytest.mark.slow

NAMES = [f"net.{x}" for x in ("embed", "layers.2.mlp", "layers.1.mlp", "layers.10.mlp")]
NAMES += ["net.layers.1.norm", "head/MatMul"]


@pytest.fixture(scope="module")
def browser():
    try:
        started = chromium()
    except FileNotFoundError as error:
        if os.environ.get("REQUIRE_BROWSER"):
            raise
        pytest.skip(str(error))
    with started:
        yield started


class Page:
    def __init__(self, browser):
        self.browser, self.address = browser, Path("report.html").resolve().as_uri()

    def open(self, report):
        report.save("report.html")
        self.browser.get(self.address)
        return self

    def find(self, selector):
        return self.browser.find_element("css selector", selector)

    def click(self, words, within):
        found = self.find(within).find_element("xpath", f".//button[. = '{words}']")
        self.browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", found)
        found.click()

    def texts(self, selector):
        nodes = "[...document.querySelectorAll(arguments[0])]"
        script = f"return JSON.stringify({nodes}.map(x => x.textContent))"
        return json.loads(self.browser.execute_script(script, selector))

    def wait_for(self, condition):
        WebDriverWait(self.browser, 30, 0.02).until(lambda _: condition())

    def choose(self, name, words):
        select = self.find(f"[name={name}]")
        Select(select).select_by_visible_text(words)

    @property
    def names(self):
        return self.texts("#body td:first-child")

    @property
    def modules(self):
        return self.texts("#tree .name")


@pytest.fixture
def page(browser):
    """After each test, the page must have logged nothing, and asked for nothing but itself."""
    set_screen(browser, 1280)
    browser.get_log("browser"), browser.get_log("performance")
    page = Page(browser)
    yield page
    assert browser.get_log("browser") == []
    events = [json.loads(x["message"])["message"] for x in browser.get_log("performance")]
    sent = (x["params"] for x in events if x["method"] == "Network.requestWillBeSent")
    asked = {x["request"]["url"] for x in sent if x["documentURL"] == page.address}
    assert {url for url in asked if not url.startswith("data:")} == {page.address}


def test_a_real_overflow_is_the_first_thing_said(page):
    with ne.settings(chip="910A"), ne.record() as report:
        ne.log(ne.exp(np.float16([1, 12])))
    page.open(report)
    assert page.texts("h1") == ["FAILED: 1 ok, 1 overflow"]
    assert page.texts("h2")[0] == "Findings"
    assert "test_browser.py:" in page.texts(".findings .place")[0]
    page.find(".findings li").click()
    assert page.names == ["Exp"]


def test_a_finding_shows_its_rows_with_its_place_selected(page):
    page.open(training())
    assert page.texts(".findings .badge") == ["error", "warning", "note"]
    assert page.texts(".findings button") == ["Show its row", "Show 2 rows"]
    page.find("[name=text]").send_keys("embed")
    page.find("[data-finding='1']").send_keys(Keys.ENTER)
    assert page.names == ["net.layers.2.mlp", "head/MatMul"]
    assert page.texts("#details dd")[0] == "head/MatMul"
    page.click("Clear filters", "#rows")
    assert page.names == NAMES
    assert "4194304" in page.texts("#body td")


def test_the_tree_opens_to_the_worst_and_folds(page):
    page.open(training())
    opened = ["net", "embed", "layers", "layers.2", "layers.1", "layers.10", "mlp", "head"]
    assert page.modules == opened
    assert page.texts("#tree > ul > li > .module > *") == [
        *("net", "overflow", "-1.5", "Inf", "5 rows"),
        *("head", "mismatch", "1.5", "NaN", "1 row"),
    ]
    page.click("layers.1", "#tree")
    assert page.modules == [*opened[:5], "mlp", "norm", *opened[5:]]
    page.click("2 rows", "#tree")
    assert page.names == ["net.layers.1.mlp", "net.layers.1.norm"]  # And not "layers.10".
    page.find("#tree .name").send_keys(Keys.SPACE)
    assert page.modules == ["net", "head"]


def test_sorting_goes_worst_first_then_the_other_way_then_back(page):
    page.open(training())
    for column, orders in {
        "Headroom": ["351042", "240153"],
        "Own error": ["531042", "401352"],  # NaN, Inf, the numbers, and always last the missing.
        "Step": ["012354"],
        "Node": ["502413"],
        "Verdict": ["351024", "024153", "012345"],
    }.items():
        for order in orders:
            page.click(column, "#headings")
            assert page.names == [NAMES[int(i)] for i in order], column


def test_filters_combine(page):
    page.open(training())
    page.find("[name=text]").send_keys("MLP train.py")
    assert page.names == NAMES[1:4]
    page.find("[name=step]").send_keys("1")
    assert page.names == NAMES[2:4]
    page.choose("verdict", "any failure")
    assert (page.names, page.texts("#count")) == (NAMES[3:4], ["1 of 6 rows"])
    page.choose("rank", "0")
    assert page.names == []
    assert page.find("#nothing").is_displayed()
    page.click("Clear filters", "#rows")
    page.choose("pass", "backward")
    assert page.names == NAMES[4:5]


def test_plots_are_labelled_and_lead_to_rows(page):
    page.open(training())
    page.wait_for(lambda: page.texts("#layers svg"))
    assert page.texts("#layers h3") == ["Least headroom", "Own error", "Error so far"]
    assert page.texts("#steps h3") == ["Headroom", "Loss scale"]
    assert page.texts("#parting .legend span")[:2] == ["910B", "A100"]
    assert {"Step", "Scale", "32768", "65536"} <= set(page.texts("#steps text"))
    assert {"Memory", "0 B", "60 GiB"} <= set(page.texts("#memory text"))
    assert {"Bits left", "> 32", "1e-4", "Inf/NaN"} <= set(page.texts("#layers text"))
    plot = page.find("#layers svg")
    plot.send_keys(Keys.RIGHT, Keys.RIGHT)
    assert page.texts("#layers .tip")[0] == "net.layers.2.mlp" + "forward: 9.0"
    right = plot.rect["width"] // 2 - 20
    ActionChains(page.browser).move_to_element_with_offset(plot, right, 40).click().perform()
    assert page.names == ["head/MatMul"]


def test_the_rank_that_runs_out_of_memory_is_unfolded(page):
    page.open(training())
    (summary,) = page.texts(".device[open] summary")
    assert summary == "Rank 1 peaks at 40.00 GiB of 64.00 GiB out of memory"
    assert page.texts(".device[open] .parts tr > *")[:3] == ["weights", "30.00 GiB", "75%"]


@pytest.mark.parametrize(
    "name",
    [
        "</script><img src=x onerror=alert(1)><!--<script>\"'&amp;$data\u2028\ud800\\",
        "__proto__",
        "a." * 20_000 + "b" * 100_000,
    ],
    ids=["markup", "prototype", "long"],
)
def test_names_stay_text_and_fit_a_narrow_screen(page, name):
    set_screen(page.browser, 380, scheme="dark")
    page.open(training(name))
    page.click("Show its row", "#findings")
    assert page.texts("#details dd")[0] == name
    assert page.texts(".message")[0].startswith(name[:40])
    assert page.texts(".worst .badge") == ["overflow"]
    assert (page.texts("img"), len(page.texts("script"))) == ([], 2)
    assert page.browser.execute_script("return document.documentElement.scrollWidth") <= 380


def test_findings_need_no_script(page):
    page.browser.execute_cdp_cmd("Emulation.setScriptExecutionDisabled", {"value": True})
    try:
        page.open(training())
        shown = page.find("main").text
    finally:
        page.browser.execute_cdp_cmd("Emulation.setScriptExecutionDisabled", {"value": False})
    assert all(x in shown for x in ("FAILED", "net.layers.10.mlp overflows.", "need JavaScript"))
    assert "Show its row" not in shown


def test_what_has_no_data_is_left_out_or_explained(page):
    assert page.open(ne.Report()).texts("h2") == ["Findings"]
    page.open(ne.Report([row("a", error=None)]))
    assert page.texts("h2") == ["Findings", "Chip and settings", "Modules", "By layer", "Rows"]
    assert "--reference" in page.find("#layers").text
    assert "dry run" in page.open(report_with([row("a")], is_dry=True)).find("#layers").text


def test_a_hundred_thousand_rows_are_all_there_in_a_small_document(page):
    page.open(long_run())
    assert page.texts("#count") == ["100,000 rows"]
    assert page.texts(".worst .name") == ["spoilt"]
    page.browser.execute_script("document.getElementById('scroller').scrollTop = 1e9")
    page.wait_for(lambda: page.names[-1] == "net.99999")
    page.find("#scroller").send_keys(Keys.HOME, Keys.PAGE_DOWN, Keys.DOWN)
    assert page.texts("#body [aria-current=true] td")[0] == "net.19"
    page.click("Headroom", "#headings")
    assert page.names[:3] == ["net.spoilt", "net.0", "net.997"]
    page.find("[name=text]").send_keys("t.9999")
    assert sorted(page.names) == ["net.9999", *(f"net.9999{i}" for i in range(10))]
    assert page.browser.execute_script("return document.querySelectorAll('*').length") < 4000
    assert Path("report.html").stat().st_size < 100 * 100_000
