"""The episode explorer, in a real browser."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from latentcbf.control.modes import MODES
from latentcbf.runtime.decision_log import tabulate_decisions
from pipelines.report.explorer.payload import build_explorer, select_video_indices
from pipelines.report.explorer.timeline import convert_decisions
from pipelines.report.page import render_page
from pipelines.report.video_encoding import encode_video
from world_model.spec import RobotSpec

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
USER_TEXT = "--></script><b id=markup>" + "x" * 80
STEP_COUNT, GREY_LEVELS_PER_STEP = 20, 12
OVERRIDES = {
    5: {"status": "corrected", "active_constraint": "avoid", "proposed_value": 0.125},
    6: {"status": "corrected", "active_constraint": "avoid", "proposed_value": 0.375},
    9: {"steered_value": 0.5},
    12: {"status": "fault", "active_constraint": "fault", "cause": USER_TEXT, "proposed": [None, 300]},
}
READ_GREY_LEVEL = """video => {
    const canvas = new OffscreenCanvas(1, 1).getContext("2d");
    canvas.drawImage(video, 0, 0);
    return canvas.getImageData(0, 0, 1, 1).data[0];
}"""


def create_timeline(outcome, overrides):
    entry = {"proposed": [1, 300], "safe_action": [1, 300], "status": "nominal", "intervened": False}
    entry |= {"value": 0.75, "margin": 1, "threshold": 0.25, "proposed_value": 0.5, "action_value": 0.5}
    changes = {step: {"safe_action": [-0.5, 300], "intervened": True} | fields for step, fields in overrides.items()}
    decisions = tabulate_decisions([entry | changes.get(step, {}) for step in range(STEP_COUNT)])
    grey_levels = GREY_LEVELS_PER_STEP * np.arange(STEP_COUNT + 1, dtype=np.uint8)
    video = encode_video(np.tile(grey_levels[:, None, None, None], (1, 33, 47, 3)))
    return convert_decisions(decisions, outcome, 15 if outcome == "fail" else None, video)


def open_explorer(page, explorer, directory):
    (directory / "page.html").write_text(render_page("audit.html", log_name="log", rows=[], explorer=explorer), "utf-8")
    page.goto((directory / "page.html").as_uri())


@pytest.fixture(scope="module")
def episodes():
    failed, succeeded = create_timeline("fail", {}), create_timeline("success", {})
    filtered = create_timeline("success", OVERRIDES)
    pairs = (succeeded, succeeded), (failed, filtered), (failed, replace(filtered, outcome="fail", first_failure=18))
    return [{"none": unfiltered, "cbf": timeline} for unfiltered, timeline in pairs]


@pytest.fixture(scope="module")
def browser_page():
    if CHROMIUM is None:
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page()
        expect.set_options(timeout=30_000)
        yield page


@pytest.fixture
def page(browser_page, episodes, tmp_path):
    spec = RobotSpec({}, 0, [0, 0], [1, 1], [], action_names=["turn", USER_TEXT], control_rate=4)
    explorer = build_explorer(episodes, {1, 2}, ["", "", USER_TEXT], spec)
    errors, urls = [], []
    browser_page.on("pageerror", lambda error: errors.append(error))
    browser_page.on("request", lambda request: urls.append(request.url))
    browser_page.set_viewport_size({"width": 1280, "height": 1000})
    open_explorer(browser_page, explorer, tmp_path)
    expect(browser_page.locator("#episode-title")).to_have_text("Episode 1")
    yield browser_page
    assert not errors and {url.partition(":")[0] for url in urls} <= {"file", "blob", "data"}


def assert_video_step(page, step):
    is_shown = f"""() => [...document.querySelectorAll("video")].map({READ_GREY_LEVEL})
        .filter(level => Math.abs(level - {step * GREY_LEVELS_PER_STEP}) < 5).length === 2"""
    page.wait_for_function(is_shown)


def test_each_override_is_marked_and_explained(page):
    explanation, marks = page.locator("#explanation"), page.locator("#value-chart [data-reason]")
    assert marks.evaluate_all("marks => marks.map(mark => mark.dataset.reason)") == ["avoid", "lookahead", "fault"]
    expect(explanation).to_contain_text("Step 5: avoid constraint")
    expect(explanation).to_contain_text("0.125, which is below the threshold 0.250")
    expect(page.locator("#actions td")).to_have_text(["1.0000", "−0.5000", "300.00", "300.00", "0.125", "0.500"])
    page.click("#next-override")
    expect(explanation).to_contain_text("0.375. That is above the threshold 0.250, but the drop from 0.750")
    page.keyboard.press("n")
    expect(explanation).to_contain_text("Step 9: steered by look-ahead")
    page.keyboard.press("n")
    expect(explanation).to_contain_text(USER_TEXT)
    expect(page.locator("#actions td").first).to_have_text("–")
    expect(page.locator("#next-override")).to_be_disabled()
    page.keyboard.press("ArrowLeft")
    expect(explanation).to_contain_text("Step 11: no override")


def test_videos_follow_the_step_and_can_be_paused(page):
    assert_video_step(page, 5)
    page.locator("#step").fill(str(STEP_COUNT))
    assert_video_step(page, STEP_COUNT)
    expect(page.locator("figcaption")).to_have_text(["unfiltered: fail", "cbf: success"])
    page.locator("#value-chart").click(position={"x": 44, "y": 50})
    assert_video_step(page, 0)
    page.clock.install(time=0)
    page.clock.pause_at(3600)
    page.click("#play")
    page.clock.run_for(2000)
    page.click("#play")
    page.clock.run_for(2000)
    page.clock.resume()
    expect(page.locator("#position")).to_have_text("step 8 of 20")
    assert_video_step(page, 8)


def test_selectors_restrict_the_list_on_a_narrow_screen(page):
    page.set_viewport_size({"width": 420, "height": 800})
    rows = page.locator("#episode-list span")
    page.select_option("#outcome", "success")
    expect(rows).to_have_text(["0", "1"])
    page.select_option("#reason", "absent")
    expect(page.locator("#videos")).to_contain_text("no video of this episode")
    page.select_option("#unfiltered-outcome", "fail")
    expect(page.locator("#episode-count")).to_have_text("0 of 3 episodes")
    expect(page.locator("#episode")).to_be_hidden()
    page.select_option("#reason", "fault")
    page.select_option("#outcome", "fail")
    expect(page.locator("#episode-title")).to_have_text(f"Episode 2 · {USER_TEXT}")
    page.locator("#step").fill("12")
    assert page.evaluate("document.documentElement.scrollWidth") == 420 and not page.locator("#markup").count()


def test_failures_have_priority_for_videos(episodes):
    megabytes = max(sum(len(timeline.video) for timeline in episode.values()) for episode in episodes) / 1e6
    selections = [select_video_indices(episodes, factor * megabytes) for factor in (0, 1.1, 2.1, 3.1)]
    assert selections == [set(), {2}, {1, 2}, {0, 1, 2}]


@pytest.mark.parametrize("name", [*MODES, "none", "stop", "lookahead", "initial"])
def test_every_filter_is_described(episodes, name):
    explorer = build_explorer([{name: episodes[0]["none"]}], set())
    assert f"<dt><b>{name}</b></dt>" in render_page("explorer/explorer.html", explorer=explorer)


def test_a_long_list_scrolls_to_its_last_episode(browser_page, episodes, tmp_path):
    open_explorer(browser_page, build_explorer(episodes * 100, set()), tmp_path)
    browser_page.locator("#episode-list").evaluate("list => list.scrollTop = list.scrollHeight")
    browser_page.click("#episode-list [value='299']")
    expect(browser_page.locator("#episode-title")).to_have_text("Episode 299")
    browser_page.keyboard.press("ArrowUp")
    expect(browser_page.locator("#episode-list [aria-current=true] span")).to_have_text("298")
