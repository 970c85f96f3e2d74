"""`latentcbf audit`."""

import json
import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from latentcbf import EpisodeWriter
from latentcbf.audit import AuditResult, audit_episodes
from latentcbf.runtime.filter import RuntimeFilter


@pytest.mark.parametrize(
    ("alarms", "steps"), [("000111", 3), ("110110", 3), ("111111", 6), ("111100", 0), ("000000111", 0)]
)
def test_warning_time_is_the_last_consecutive_alarm_before_the_failure(alarms, steps):
    decisions = np.array([("corrected" if alarm == "1" else "nominal",) for alarm in alarms + "0"], [("status", "U9")])
    assert (
        AuditResult("", True, np.arange(len(decisions)) >= 6, decisions).count_warning_steps(lead_time_steps=2) == steps
    )


def test_audit_detects_collisions_without_false_alarms(run_cli, dubins_env, tmp_path, read_explorer):
    with EpisodeWriter(tmp_path / "logs") as writer:
        for y, labelled in (0.65, True), (-0.6, True), (1.4, True), (0.65, False):
            observation, info = dubins_env.reset(seed=0, options={"state": [-1.4, y, 0]})
            for _ in range(30):
                writer.step(observation, [0], info["failure"] if labelled else None)
                observation, *_, info = dubins_env.step(np.zeros(1))
            writer.end(observation)
    assert "Failures detected" in run_cli("audit", "filter=pretrained:dubins", f"run_dir={tmp_path / 'logs'}")
    audit = json.loads((tmp_path / "logs" / "audit.json").read_text())
    assert (audit["episodes"], audit["failing"], audit["safe"]) == (4, 2, 1)
    assert audit["caught_in_time"] == 1 and 10 <= audit["warning_steps"] < 24 and audit["false_alarm_episodes"] == 0
    timelines = [episode["cbf"] for episode in read_explorer(tmp_path / "logs" / "audit.html")]
    assert [timeline["outcome"] for timeline in timelines] == ["fail", "fail", "safe", "unlabelled"]
    assert [timeline["overrideCount"] > 0 for timeline in timelines] == [True, True, False, True]
    assert all(timeline["video"] and timeline["isShadow"] for timeline in timelines)
    message = run_cli("audit", f"source={tmp_path / 'logs'}", f"run_dir={tmp_path}", fails=True)
    assert "'scene'" in message and "'image'" in message


def test_audit_of_a_run_replays_its_held_out_episodes(run_cli, run_directory):
    run_cli("audit", f"run_dir={run_directory}")
    assert json.loads((run_directory / "audit.json").read_text())["episodes"] == 11


def test_the_label_of_the_last_observation_is_audited(collect_episode, dubins_env, dubins_filter):
    policy = SimpleNamespace(reset=lambda: None, act=lambda observation: np.zeros(1))
    episode = collect_episode(dubins_env, policy, 0, {"state": [-1.3, 0, 0]}, 3).episode
    (result,) = audit_episodes(dubins_filter.checkpoint, [replace(episode, failure=np.arange(len(episode)) >= 3)])
    assert result.failure.tolist() == [False, False, False, True] and result.margin[-1] > 0 and len(result.alarm) == 3


def test_audit_of_a_decision_log_needs_no_filter(run_cli, dubins_env, dubins_filter, tmp_path, read_explorer):
    safety_filter = RuntimeFilter(dubins_filter.backend, log=tmp_path / "robot.log")
    for state in [-0.5, 1.0, -0.1], [-1.4, 1.4, 0]:
        safety_filter.reset()
        observation, _ = dubins_env.reset(seed=0, options={"state": state})
        safety_filter(observation, [-2 if state[0] > -1 else 0])
    (tmp_path / "labels.csv").write_text("episode,failure_step\n0,1\n")
    arguments = "audit", "task=own", f"source={tmp_path / 'robot.log'}", f"run_dir={tmp_path / 'output'}"
    assert re.search(r"Episodes with an override +1", run_cli(*arguments, f"labels={tmp_path / 'labels.csv'}"))
    first, second = (episode["log"] for episode in read_explorer(tmp_path / "output" / "audit.html"))
    assert (first["outcome"], first["overrideCount"], first["isShadow"]) == ("fail", 1, False)
    assert (second["outcome"], second["overrideCount"]) == ("unlabelled", 0)
