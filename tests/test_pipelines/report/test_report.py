"""The report of the tiny run."""

import base64
import io
import json
import re

import av
import numpy as np
import pytest

from pipelines.evaluation.results import EpisodeResult, get_result_path
from pipelines.report.explorer.timeline import convert_episode_result


def test_the_report_is_complete_and_self_contained(tiny_run):
    report = json.loads((tiny_run / "report" / "report.json").read_text())
    assert list(report["filters"]) == ["none", "stop", "switch", "cbf", "lookahead"]
    for row in report["filters"].values():
        assert row["episodes"] == 2 and row["fail"] + row["stall"] + row["success"] == pytest.approx(1)
    assert report["filters"]["none"]["override_all"] == 0
    assert set(report["margin"]) == {"accuracy", "false_safe", "max_jump", "range"}
    sources = re.findall(r'(?:src|href)="(.{5})', (tiny_run / "report" / "index.html").read_text("utf-8"))
    assert sources == ["data:"] * 5


def test_the_explorer_has_every_episode_with_a_frame_for_each_observation(tiny_run, read_explorer):
    episodes = read_explorer(tiny_run / "report" / "index.html")
    assert [len(timelines) for timelines in episodes] == [5, 5]
    for index, timelines in enumerate(episodes):
        for name, timeline in timelines.items():
            result = EpisodeResult.load(get_result_path(tiny_run / "evaluation", name, index))
            assert (timeline["outcome"], timeline["stepCount"]) == (result.outcome, len(result.executed))
            assert "unrecorded" not in timeline["reasons"] and timeline["overrideCount"] >= result.is_overridden.sum()
            with av.open(io.BytesIO(base64.b64decode(timeline["video"]))) as container:
                assert sum(1 for _ in container.decode(video=0)) == len(result.executed) + 1


def test_a_result_without_decisions_still_has_its_overrides(tiny_run, tmp_path):
    with np.load(get_result_path(tiny_run / "evaluation", "cbf", 0)) as arrays:
        stored = {key: arrays[key] for key in arrays.keys() - {"decisions", "video"}}
    stored["nominal"] = stored["executed"] + (np.arange(len(stored["executed"])) == 1)[:, None]
    np.savez(tmp_path / "result.npz", **stored)
    timeline = convert_episode_result(EpisodeResult.load(tmp_path / "result.npz"), "cbf", 0)
    assert timeline.reasons[:3].tolist() == ["", "unrecorded", ""] and not timeline.video
