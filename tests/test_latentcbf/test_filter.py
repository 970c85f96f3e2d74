"""`SafetyFilter`: loading, and decisions in single states."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from latentcbf import SafetyFilter
from latentcbf.models.checkpoint import FilterCheckpoint

FORMAT_3 = Path(__file__).parents[1] / "fixtures" / "format-3"
NEAR_OBSTACLE_STATE = [-0.5, 1.0, -0.1]  # the maximum left turn still avoids the upper obstacle
LEFT, RIGHT = np.array([2.0]), np.array([-2.0])


@pytest.mark.parametrize("settings", [{}, {"mode": "switch"}])
def test_the_first_step_is_filtered(dubins_env, load_pretrained, settings):
    observation, _ = dubins_env.reset(seed=0, options={"state": NEAR_OBSTACLE_STATE})
    decision = load_pretrained("dubins", **settings)(observation, RIGHT)
    assert decision.intervened and decision.action[0] > 0


def test_a_safe_action_passes_unchanged(dubins_env, dubins_filter):
    observation, _ = dubins_env.reset(seed=0, options={"state": [-1.2, 0, 0]})
    action = np.array([0.123], np.float32)
    decision = dubins_filter(observation, action)
    assert (decision.status, decision.intervened) == ("nominal", False)
    assert np.array_equal(decision.action, action) and decision.value > 0


def test_an_unrecoverable_state_has_the_status_fallback(dubins_env, dubins_filter):
    observation, _ = dubins_env.reset(seed=0, options={"state": [-0.3, 0.75, 0]})
    decision = dubins_filter(observation, RIGHT)
    assert decision.status == "fallback" and decision.value < 0 < decision.margin


def test_an_abrupt_action_is_reduced_and_is_admitted_when_repeated(bag_env):
    safety_filter, (observation, _) = SafetyFilter.load(FORMAT_3 / "bag", jolt=1), bag_env.reset(seed=0)
    action, speeds = np.array([0, 0.6, 0, 0, 0, 0, -1], np.float32), []
    for _ in range(8):
        decision = safety_filter(observation, action)
        speeds.append(decision.action[1])
        observation, *_ = bag_env.step(decision.action)
    assert 0 < speeds[0] < 0.5 and max(speeds) == action[1]


def test_a_nonfinite_network_output_holds_the_position_and_the_gripper(bag_env):
    checkpoint, (observation, _) = FilterCheckpoint.load("pretrained:bag"), bag_env.reset(seed=0)
    checkpoint.safety_model.critic.value.g[-1].bias.fill_(torch.nan)
    decision = SafetyFilter(checkpoint)(observation, -np.ones(7), executed=np.eye(7)[6])
    assert (decision.status, decision.cause) == ("fault", "non-finite network")
    assert np.array_equal(decision.action, np.eye(7)[6])


def test_loading_imports_no_training_dependency_and_no_package_that_a_user_can_shadow(tmp_path):
    for name in ("policies", "pipelines", "conf"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text("raise ImportError('user package')")
    script = """
import os, sys
from latentcbf import SafetyFilter
SafetyFilter.load("pretrained:bag")
assert not {"lightning", "wandb", "hydra", "mujoco", "diffusers"} & set(sys.modules)
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weights": [1, 2]}, "weights must have 1 entries.*got 2"),
        ({"weights": [0]}, "filter.locked excludes"),
        ({"locked": [0]}, "locked must be a proper subset"),
        ({"budget": 0}, "budget must be a positive"),
        ({"mode": "unknown"}, "mode must be one of"),
    ],
)
def test_invalid_settings_are_rejected(settings, message):
    with pytest.raises(ValueError, match=message):
        SafetyFilter.load("pretrained:dubins", **settings)
