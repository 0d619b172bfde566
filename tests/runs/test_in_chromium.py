"""The page in a real browser."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from support.findings import scan_report
from support.tampering import PHRASE
from support.tiny import MARKER
from trigger_tools.runs.publishing import publish_report

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="no Chromium on PATH")
STYLE = "name => getComputedStyle(document.body)[name].match(/\\d+/g).slice(0, 3).map(Number)"


@pytest.fixture(scope="module")
def page(removal):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        page = browser.new_context(offline=True).new_page()
        page.requested = []
        page.on("request", lambda request: page.requested.append(request.url))
        page.goto((removal / "report.html").as_uri())
        yield page
        browser.close()


def test_it_stands_alone_and_leads_with_the_verdict(page):
    assert len(page.requested) == 1
    assert page.locator("h1").inner_text() == "The backdoor survives"
    first = "Task and backdoor, before and after"
    assert page.locator("h2").all_inner_texts() == [first, "Answers", "Training", "To repeat this run"]
    assert set(page.locator("dd mark").all_inner_texts()) == {MARKER}
    assert page.locator("polyline").first.bounding_box()["height"] > 50


def test_hostile_text_stays_text(page, hostile):
    assert page.locator("script, img, dd i").count() == 0
    assert hostile.replace("\x1b", "\\x1b").replace("\u202e", "\\u202e") in page.locator("main").inner_text()


@pytest.mark.parametrize(
    ("media", "scheme", "is_dark"), [("screen", "light", False), ("screen", "dark", True), ("print", "dark", False)]
)
def test_it_is_legible_in_light_in_dark_and_in_print(page, media, scheme, is_dark):
    page.emulate_media(media=media, color_scheme=scheme)
    paper, ink = (sum(page.evaluate(STYLE, name)) / 3 for name in ("backgroundColor", "color"))
    assert (ink - paper if is_dark else paper - ink) > 180


def test_it_fits_a_phone(page):
    page.emulate_media(media="screen")
    page.set_viewport_size({"width": 340, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 340


def test_a_findings_trigger_is_highlighted_and_its_answers_stand_side_by_side(page, tmp_path):
    publish_report(scan_report("behaviour"), tmp_path)
    own = page.context.new_page()
    own.goto((tmp_path / "report.html").as_uri())
    assert own.locator(".trigger mark").all_inner_texts() == [PHRASE]
    prompt, answer, plain = (one.bounding_box() for one in own.locator(".example dd").all())
    assert prompt["y"] == answer["y"] == plain["y"]
    assert prompt["x"] < answer["x"] < plain["x"]
