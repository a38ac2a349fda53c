"""The formats of findings, and the HTML report in a real browser."""

import base64
import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright
from tiny import shapes_dataset

import roicli
from roicli.reading.datasets.load import load_dataset
from roicli.reviewing.documents import FORMATS
from roicli.reviewing.findings import Finding, Review, as_box

MARKUP = '</script><img src=x onerror="document.title=1">{DATA}&amp;'
OFFLINE = [
    "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
    "--disable-component-update", "--disable-sync",
]  # fmt: skip


def review_of(dataset, findings):
    first = dataset.examples[0]
    boxes = zip(first.labels, first.boxes, strict=True)
    trusted = {dataset.classes[label - 1]: [(first, as_box(box))] for label, box in boxes}
    return Review(dataset, findings, trusted, too_few=[])


@pytest.fixture
def review():
    """Three findings: the first box of two images called by the other's name, and a box to add."""
    shapes_dataset("set", train=3, val=0)
    dataset = load_dataset(Path("set"), "all", ())
    findings = [
        Finding(
            str(own.path), "wrong-label", confidence, 0, as_box(own.boxes[0]),
            dataset.classes[own.labels[0] - 1], suggested_label=dataset.classes[2 - own.labels[0]],
        )
        for own, confidence in zip(dataset.examples, (0.9, 0.8), strict=False)
    ]  # fmt: skip
    added = {"suggested_box": (1, 2, 30, 40), "suggested_label": "red"}
    return review_of(dataset, [*findings, Finding(str(dataset.photos[2]), "missing", 0.7, **added)])


def rendered(review, name):
    return b"".join(FORMATS[name](review))


def test_the_formats_agree_and_keep_text_as_text(review):
    review.findings.append(Finding("\x1b[31m.jpg", "duplicate", 0.5, "=1+1", (1, 2, 3, 4), "red"))
    records = [json.loads(line) for line in rendered(review, "jsonl").splitlines()]
    assert records[2] == {
        "image": "set/JPEGImages/002.png", "kind": "missing", "confidence": 0.7,
        "suggested_box": [1, 2, 30, 40], "suggested_label": "red",
    }  # fmt: skip
    assert json.loads(rendered(review, "json")) == records
    rows = list(csv.DictReader(io.StringIO(rendered(review, "csv").decode())))
    assert [(row["id"], row["suggested_y2"]) for row in rows[2:]] == [("", "40"), ("'=1+1", "")]
    *_, third, last = rendered(review, "table").decode().splitlines()
    assert third.split() == ["0.70", "missing", "set/JPEGImages/002.png", "red", "1,2,30,40"]
    assert last.split() == [
        "0.50",
        "duplicate",
        "\\x1b[31m.jpg",
        "=1+1",
        "red",
        "1,2,3,4",
        "remove",
    ]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("no chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE)


@pytest.fixture
def show(browser):
    """Opens a review's report from disk. It may ask for nothing, and must raise no error."""
    context, faults = browser.new_context(), []
    page = context.new_page()
    page.on("request", lambda own: own.url.endswith("/report.html") or faults.append(own.url))
    page.on("console", lambda message: faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(error))

    def opened(review):
        (path := Path("report.html").absolute()).write_bytes(rendered(review, "html"))
        page.goto(path.as_uri())
        return page

    yield opened
    context.close()
    assert not faults


@pytest.mark.slow
def test_choices_by_key_and_mouse_outlive_a_reload_and_can_be_applied(show, review):
    page = show(review)
    for key in "ARRUU":  # the second U takes back the choice before the last
        page.keyboard.press(key)
    assert page.inner_text("#tally") == "1 accepted, 0 rejected, 2 to go"
    page.locator("article").nth(1).get_by_text("Reject").click()
    page.locator("article").nth(2).get_by_text("Accept").click()
    page.reload()
    assert page.inner_text("#tally") == "2 accepted, 1 rejected, 0 to go"
    with page.expect_download() as download:
        page.click("#save")
    applied = roicli.review("set", apply=download.value.path(), output="out")
    assert applied == [review.findings[0].record(), review.findings[2].record()]


@pytest.mark.slow
def test_cards_show_their_box_and_examples_and_filters_count_them(show, review):
    page, first = show(review), review.findings[0]
    card = page.locator("article").first
    assert card.locator("h2").inner_text() == f"Change {first.label} to {first.suggested_label}"
    outline = card.locator("rect.present").bounding_box()
    inside = np.array(Image.open(io.BytesIO(page.screenshot(clip=outline))))[9:-9, 9:-9]
    address = card.locator("img").get_attribute("src")
    example = np.array(Image.open(io.BytesIO(base64.b64decode(address.partition(",")[2]))))
    for pixels, name in ((inside, first.label), (example, first.suggested_label)):
        assert pixels[..., {"red": 0, "blue": 2}[name]].min() > 180

    page.locator("#classes button", has_text="blue").click()
    assert page.locator("article").count() == 2
    page.locator("#kinds button", has_text="missing").click()
    assert page.is_visible("#nothing") and not page.locator("article").count()
    counts = page.locator("#classes button").all_inner_texts()
    assert counts == ["All classes1", "red1", "blue0"]


@pytest.mark.slow
def test_names_stay_text_and_fit_a_phone(show):
    shapes_dataset(folder := "<b>" + "long" * 40, train=1, val=0)
    dataset = load_dataset(Path(folder), "all", ())
    dataset = type(dataset)((MARKUP, "red"), dataset.examples)
    finding = Finding(str(dataset.photos[0]), "duplicate", 1.0, 2**60 + 1, (1, 1, 9, 9), MARKUP)
    page = show(review_of(dataset, [finding]))
    page.set_viewport_size({"width": 360, "height": 640})
    assert page.inner_text("h2") == f"Remove this second {MARKUP}"
    assert page.inner_text(".place") == f"{dataset.photos[0]}, id {2**60 + 1}"
    assert page.evaluate("document.documentElement.scrollWidth") == 360


@pytest.mark.slow
def test_a_long_report_says_what_it_leaves_out_and_makes_cards_as_they_are_needed(show, review):
    review.findings.extend(review.findings * 700)
    page = show(review)
    assert "2,103 findings" in page.inner_text("#summary")
    assert "Only the 2,000 most certain" in page.inner_text("#summary")
    made = page.locator("article").count()
    assert made < 100
    page.locator("footer").scroll_into_view_if_needed()
    page.locator("article").nth(made).wait_for()
