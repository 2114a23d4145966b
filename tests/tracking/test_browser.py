"""What a reader does in MLflow's UI without the manual, on a study that was run twice with different arms."""

import re

import pytest

from tests.tracking.browser import browser_page
from tests.tracking.mirrored import run_twice, ui

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.slow
RUN_NAMES = ".ag-pinned-left-cols-container a"


@pytest.fixture(scope="module")
def opened(toy_images, tmp_path_factory):
    with browser_page() as page, ui(run_twice(toy_images, tmp_path_factory.mktemp("twice"))) as served:
        yield page, served[2]


@pytest.fixture
def page(opened):
    """At the address that `orchestrate ui` printed."""
    page, address = opened
    page.goto("about:blank")
    page.goto(address)
    expect(page.locator(RUN_NAMES)).to_have_count(2)
    return page


def follow(page, words):
    """Click a link of a description, which opens a new tab."""
    with page.expect_popup() as tab:
        page.get_by_role("link", name=words).click()
    return tab.value


def test_the_current_arms_are_ranked_and_two_are_compared(page):
    expect(page.locator(RUN_NAMES)).to_have_text(["nrbvi", "color"])
    expect(page.locator('.ag-cell[col-id*="rank"]')).to_have_text(["1", "2"])
    expect(page.get_by_text("Welcome to MLflow Assistant")).to_have_count(0)
    page.locator(".ag-header-select-all input:visible").click()
    page.get_by_role("button", name="Compare").click()
    expect(page.get_by_role("row", name=re.compile("^preprocess nrbvi color"))).to_be_attached()
    expect(page.get_by_role("tabpanel")).to_contain_text(re.compile("Metrics:.*test_accuracy_mean"))
    expect(page.get_by_role("grid").get_by_role("link", name="rank")).to_be_attached()
    expect(page.get_by_text("Something went wrong")).to_have_count(0)


def test_an_arm_leads_to_its_curves_and_parallel_coordinates(page):
    page.get_by_role("link", name="color", exact=True).click()
    with follow(page, "curves and parallel coordinates") as tab:
        expect(tab.locator(".js-plotly-plot .scatterlayer .trace").first).to_be_attached()
        expect(tab.locator(".parcoords .dimension")).to_contain_text(["dropout", "lr", "val_accuracy"])
        names = tab.locator(RUN_NAMES).all_inner_texts()
    # The first run's trials count still, and the final fit went to the other arm.
    assert len(names) == 10 and all(name.endswith("color") for name in names)
    assert len({name[:4] for name in names}) == len(names)


def test_pruned_trials_do_not_look_like_failed_ones(page):
    page.get_by_role("button", name="Arms").click()
    page.get_by_text("Trials", exact=True).click()
    expect(page.get_by_text("diverged as scripted").first).to_be_visible()

    def icon(words):
        row = page.locator(".ag-pinned-left-cols-container .ag-row", has_text=words).first
        return row.locator('[col-id="runDateAndNestInfo"] svg').last.inner_html()

    assert icon("search pruned") == icon("repeat") != icon("search failed")
    expect(page.get_by_text("grayscale")).to_have_count(0)


def test_the_report_opens_and_has_no_dead_link(page):
    with follow(page, "The study's report") as tab:
        report = tab.frame_locator("iframe#html")
        expect(report.locator("#answer")).to_contain_text("nrbvi")
        expect(report.locator('a:not([href^="#"])')).to_have_count(0)
        expect(report.locator("section").last).not_to_be_in_viewport()
        report.locator("nav a").last.click()
        expect(report.locator("section").last).to_be_in_viewport()


def test_the_winners_model_has_its_scores_and_the_lines_that_load_it(page):
    with follow(page, "The winner's model") as tab:
        model_id = re.search(r"m-\w+", tab.url)[0]
        expect(tab.get_by_text(f'mlflow.pyfunc.load_model("models:/{model_id}")')).to_be_visible()
        expect(tab.get_by_text("test_accuracy", exact=True)).to_be_visible()
    page.get_by_role("link", name="Models", exact=True).click()
    expect(page.get_by_role("link", name=re.compile(r"#\d+ · "))).to_have_text(
        [re.compile(r"^#\d+ · nrbvi"), re.compile(r"^\(old\) #\d+ · grayscale")]
    )
