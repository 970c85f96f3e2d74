"""Shadow mode, and the log of decisions."""

import json

import numpy as np
import pytest

from latentcbf import SafetyFilter
from latentcbf.errors import DataError
from latentcbf.runtime.decision_log import read_decision_log
from latentcbf.runtime.filter import RuntimeFilter

NEAR_OBSTACLE_STATE = [-0.5, 1.0, -0.1]  # the maximum left turn still avoids the upper obstacle
LEFT, RIGHT = np.array([2.0]), np.array([-2.0])


def test_shadow_mode_returns_the_nominal_action_and_logs_the_safe_action(dubins_env, dubins_filter, tmp_path):
    shadow = SafetyFilter.load("pretrained:dubins", shadow=True, log=tmp_path / "log.jsonl")
    observation, expected = dubins_env.reset(seed=0, options={"state": NEAR_OBSTACLE_STATE})[0], []
    for t in range(4):
        decision = shadow(observation, RIGHT)
        expected.append(dubins_filter(observation, RIGHT, executed=RIGHT if t else None))
        assert decision.action == RIGHT and not decision.intervened
        observation, *_ = dubins_env.step(decision.action)
    logged = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    assert [(entry["status"], entry["safe_action"]) for entry in logged] == [(d.status, d.action) for d in expected]
    assert "nominal" not in {entry["status"] for entry in logged}


def test_a_write_error_is_logged_and_does_not_raise(dubins_env, dubins_filter, tmp_path, caplog):
    safety_filter = RuntimeFilter(dubins_filter.backend, log=tmp_path / "log")
    (tmp_path / "log").unlink()
    (tmp_path / "log").mkdir()
    assert safety_filter(dubins_env.reset(seed=0)[0], LEFT).status != "fault" and "cannot write" in caplog.text


def test_interleaved_copies_and_restarts_are_read_as_separate_episodes(dubins_env, dubins_filter, tmp_path):
    observation, path = dubins_env.reset(seed=0, options={"state": NEAR_OBSTACLE_STATE})[0], tmp_path / "log.jsonl"
    first = RuntimeFilter(dubins_filter.backend, log=path)
    second, restarted = first.copy(), RuntimeFilter(dubins_filter.backend, log=path)
    calls = (first, RIGHT), (second, LEFT), (first, [np.nan]), (restarted, RIGHT)
    decision, *_ = [safety_filter(observation, action) for safety_filter, action in calls]
    tables = read_decision_log(path)
    np.testing.assert_array_equal(np.concatenate([table["proposed"] for table in tables]).ravel(), [-2, np.nan, 2, -2])
    assert [len(table) for table in tables] == [2, 1, 1]
    assert tables[0]["active_constraint"].tolist() == ["avoid", "fault"]
    for key in ("threshold", "proposed_value", "action_value", "nominal_value", "safe_action"):
        assert tables[0][key][0] == getattr(decision, key)


def test_a_log_of_0_3_0_with_a_truncated_line_is_read(tmp_path, caplog):
    line = (
        '{"episode": 0, "step": 0, "proposed": [1.0], "action": [0.5], "value": 0.25, "margin": 0.5, '
        '"intervened": true, "status": "corrected", "cause": "", "drift": 0.0, "safe_action": [0.5]}\n'
    )
    (tmp_path / "log.jsonl").write_text(line + line[:40])
    caplog.set_level("WARNING", "latentcbf")
    ((row,),) = read_decision_log(tmp_path / "log.jsonl")
    assert (row["value"], row["status"], row["active_constraint"]) == (0.25, "corrected", "")
    assert np.isnan(row["threshold"]) and "the first is line 2" in caplog.text


@pytest.mark.parametrize(("text", "message"), [("", "at least one decision"), ('{"loss": 1}', "decision log")])
def test_another_file_is_rejected(tmp_path, text, message):
    (tmp_path / "log.jsonl").write_text(text)
    with pytest.raises(DataError, match=message):
        read_decision_log(tmp_path / "log.jsonl")
