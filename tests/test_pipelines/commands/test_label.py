"""The labelling page, in a real browser."""

import json
import shutil
import socket
import threading
import time
from contextlib import ExitStack
from dataclasses import replace
from http.client import HTTPConnection

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from latentcbf import EpisodeWriter
from latentcbf.data.episode import Episode
from latentcbf.data.imported_store import ImportedEpisodeStore, append_episodes
from pipelines.commands.label.editor import LabelEditor
from pipelines.commands.label.server import LabelServer
from world_model.spec import RobotSpec

EPISODE_NAME = "<img src=x onerror=document.title=1>"
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
FRAME_COUNT = 30
# The first pixel of each frame is its step. A sample is that pixel and the counter, at one repaint.
SAMPLE_DISPLAY = """() => {
    const canvas = new OffscreenCanvas(1, 1).getContext("2d");
    canvas.drawImage(document.querySelector("#frames img"), 0, 0);
    const counter = document.querySelector("#position").textContent.split(" ")[1];
    return [canvas.getImageData(0, 0, 1, 1).data[0], Number(counter)];
}"""
SAMPLE_PLAYBACK = f"""async () => {{
    const samples = [];
    while (samples.at(-1)?.[1] !== {FRAME_COUNT - 1} && samples.length < 2000) {{
        await new Promise(requestAnimationFrame);
        samples.push(({SAMPLE_DISPLAY})());
    }}
    return samples;
}}"""
expect.set_options(timeout=30_000)


def create_episode(failed_steps=(), labelled=False):
    """Return an episode whose frames show a white square at `failed_steps`."""
    frames, failure = np.zeros((FRAME_COUNT, 24, 32, 3), np.uint8), np.isin(range(FRAME_COUNT), failed_steps)
    frames[:, 0, 0], frames[failure, 8:16, 8:16] = np.arange(FRAME_COUNT)[:, None], 255
    observations = {"cam": frames, "proprio": np.zeros((FRAME_COUNT, 0))}
    return Episode(observations, np.zeros((FRAME_COUNT - 1, 1)), failure & labelled, labelled)


def add_episodes(run_directory, episodes):
    append_episodes(run_directory, episodes, RobotSpec({"cam": [24, 32]}, 0, [0], [0], []))


def read_summary(run_directory):
    return json.loads((run_directory / "episodes" / "summary.json").read_text())


@pytest.fixture
def start_server(tmp_path):
    """Return a function that adds episodes to the run directory `tmp_path`, and serves it."""
    with ExitStack() as stack:

        def start(episodes):
            add_episodes(tmp_path, episodes)
            server = stack.enter_context(LabelServer(ImportedEpisodeStore.find_in(tmp_path), 0))
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
            stack.callback(server.shutdown)
            return server

        yield start


@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None:
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def page(browser):
    with browser.new_page() as page:
        script_errors = []
        page.on("pageerror", lambda error: script_errors.append(error))
        yield page
    assert not script_errors


def open_page(page, server):
    page.goto(server.url)
    expect(page.locator("#frames img")).to_be_visible()


def press_keys(page, *keys, **expected_texts):
    """Press `keys`, and wait until the element with each id of `expected_texts` contains its text."""
    for key in keys:
        page.keyboard.press(key)
    for element_id, text in expected_texts.items():
        expect(page.locator(f"#{element_id}")).to_contain_text(text)


def test_labels_are_saved_immediately_and_external_changes_are_displayed(start_server, page, tmp_path, run_cli):
    open_page(page, start_server([replace(create_episode(), name=EPISODE_NAME)] * 3))
    labels_path = tmp_path / "episodes" / "labels.csv"
    keys = "Shift+ArrowRight", "ArrowRight", "ArrowRight", "ArrowLeft", "f"
    press_keys(page, *keys, title=f"Episode 0 {EPISODE_NAME}: fails at 11", position="Step 11 of 29: failed")
    assert labels_path.read_text() == "episode,failure_step\n0,11\n"
    assert page.evaluate(SAMPLE_DISPLAY) == [11, 11]
    page.get_by_role("button", name="Next most informative").click()
    page.get_by_role("button", name="Episode is safe").click()
    press_keys(page, "ArrowDown", "End", "f", title=f"Episode 2 {EPISODE_NAME}: fails at 29")
    press_keys(page, "u", title="unlabelled", progress="2 of 3 labelled and saved")
    summary = read_summary(tmp_path)
    assert (summary["first_failure"], summary["labelled"]) == ([11, None, None], [True, True, False])

    (tmp_path / "new.csv").write_text("episode,failure_step\n2,7\n")
    run_cli("import", f"labels={tmp_path / 'new.csv'}", f"run_dir={tmp_path}")
    add_episodes(tmp_path, [create_episode()])
    page.reload()
    press_keys(page, list="fails at 7", progress="3 of 4 labelled and saved")


def test_imported_per_frame_labels_are_displayed_and_kept(start_server, page, tmp_path):
    open_page(page, start_server([create_episode(range(10, 15), labelled=True), create_episode(labelled=True)]))
    press_keys(page, "End", position="Step 29 of 29: safe", remark="train as safe")
    press_keys(page, "j", "f", position="Step 10 of 29: failed", notice="already has this label")
    press_keys(page, "ArrowLeft", "f", title="fails at 9")
    assert np.flatnonzero(ImportedEpisodeStore.find_in(tmp_path).load(0).failure).tolist() == [*range(9, 15)]
    press_keys(page, "u", title="fails at 10", notice="imported label applies")
    press_keys(page, "u", title="unlabelled", notice="imported label was removed")
    assert not ImportedEpisodeStore.find_in(tmp_path).load(0).labelled
    press_keys(page, "u", title="fails at 10")


def test_playback_and_errors_over_a_slow_connection(start_server, page, tmp_path):
    server = start_server([create_episode()] * 2)
    get_frame = server.editor.get_frame
    server.editor.get_frame = lambda *indices: time.sleep(0.1 + 0.3 * (indices[2] == 27)) or get_frame(*indices)
    open_page(page, server)
    page.keyboard.press("Space")
    samples = page.evaluate(SAMPLE_PLAYBACK)
    assert all(picture == counter for picture, counter in samples)
    assert samples[-1] == [29, 29] and len({picture for picture, _ in samples}) > 5

    page.context.set_offline(True)
    press_keys(page, "s", error="episode 0 was not saved: The server does not respond", title="unlabelled")
    page.context.set_offline(False)
    press_keys(page, "s", title="safe")
    expect(page.locator("#error")).to_be_hidden()

    (blocker := tmp_path / "episodes" / ".labels.csv.partial").mkdir()  # the next write fails
    press_keys(page, "f", error="episode 0 was not saved", title="safe")
    blocker.rmdir()
    server.token = "restarted"
    press_keys(page, "f", error="open the new address")
    assert "<" not in page.locator("#error").text_content()


def test_proposals_are_displayed_ranked_and_accepted(start_server, page, tmp_path):
    failing = [create_episode(range(onset, FRAME_COUNT)) for onset in (8, 12, 16, 20, 14)]
    is_last = np.arange(FRAME_COUNT) == FRAME_COUNT - 1
    outcomes = [replace(x, failure=is_last, labelled=True, onset_unknown=True) for x in failing[:4]]
    open_page(page, start_server([*outcomes, *[create_episode(labelled=True)] * 4, failing[4], create_episode()]))
    page.locator("#list button").nth(1).click()
    press_keys(page, title="fails at 12 (model-labelled)", proposal="The model proposes: fails at 12")
    press_keys(page, "j", position="Step 12 of 29: failed")
    mark, slider = (page.locator(selector).bounding_box() for selector in ("#mark", "#slider"))
    assert (mark["x"] + mark["width"] / 2 - slider["x"]) / slider["width"] == pytest.approx(12 / 29, abs=0.01)
    press_keys(page, "a", progress="3 are model-labelled")
    press_keys(page, "n", title="unlabelled", proposal="The model proposes")  # less certain than a known outcome

    page.get_by_role("button", name="Accept 2 confident proposals").click()
    press_keys(page, progress="10 of 10 labelled and saved; 5 are model-labelled")
    summary = read_summary(tmp_path)
    assert summary["first_failure"] == [8, 12, 16, 20, *[None] * 4, 14, None]
    assert np.flatnonzero(summary["model_labelled"]).tolist() == [0, 2, 3, 8, 9]


def test_server_requires_its_token_a_local_host_and_its_own_origin(start_server):
    server = start_server([create_episode()] * 3)

    def request_status(method, path, token=server.token, **headers):
        connection = HTTPConnection(*server.server_address)
        connection.request(method, f"/{token}{path}", headers=headers)
        return connection.getresponse().status

    assert server.server_address[0] == "127.0.0.1"
    assert request_status("GET", "", "") == request_status("POST", "/label/0/1", "wrong-token") == 404
    assert request_status("POST", "/label/0/30") == request_status("GET", "/frame/3/0/0") == 404
    assert request_status("GET", "/episodes", Host="localhost.invalid") == 403
    assert request_status("POST", "/label/0/1", Origin="http://localhost:1") == 403
    assert request_status("POST", "/label/0/1", Origin="null") == 403
    assert request_status("GET", "") == 307
    assert not server.editor.store.labels_path.exists()
    assert request_status("POST", "/label/0/29", Host="localhost:9000", Origin="http://localhost:9000") == 200


def test_busy_port_is_reported_with_its_remedy(run_cli, tmp_path):
    add_episodes(tmp_path, [create_episode()])
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        message = run_cli("label", f"run_dir={tmp_path}", f"label.port={port}", "label.browser=false", fails=True)
    assert f"got {port}, which another program is using" in message and "label.port=0" in message


def test_one_channel_frames_are_served_as_rgb(tmp_path):
    observation = {
        "front": np.full((20, 24, 3), 90, np.uint8),
        "depth": np.full((20, 24), 40_000, np.uint16),
        "thermal": np.full((20, 24, 1), 300.25, np.float32),
    }
    with EpisodeWriter(tmp_path) as writer:
        writer.step(observation, [0])
        writer.end(observation)
    editor = LabelEditor(ImportedEpisodeStore.find_in(tmp_path))
    frames = [editor.get_frame(0, camera, 0) for camera in range(3)]
    assert [(frame.shape[-1], frame.dtype) for frame in frames] == [(3, np.uint8)] * 3
