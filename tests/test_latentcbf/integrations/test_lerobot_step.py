"""The processor step in lerobot's own pipeline. Skipped if lerobot is not installed."""

import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from latentcbf import SafetyFilter

pytest.importorskip("lerobot")
from lerobot.processor import make_default_robot_action_processor

from latentcbf.integrations.lerobot import SafetyFilterStep

MANUAL_PATH = Path(__file__).parents[3] / "docs" / "integrations.md"
ACTION_KEYS = [f"axis_{index}.vel" for index in range(7)]


class SimulatedRobot:
    """A Gymnasium environment with the features and methods of a LeRobot `Robot`."""

    def __init__(self, env, action_keys, options=None):
        self.env, self.action_features = env, dict.fromkeys(action_keys, float)
        self.observation, self.failures = env.reset(seed=0, options=options)[0], []
        self.observation_features = {key: np.shape(value) or float for key, value in self.get_observation().items()}

    def get_observation(self):
        joints = {f"joint_{index}.pos": float(value) for index, value in enumerate(self.observation["proprio"])}
        return joints | {key: frame for key, frame in self.observation.items() if key != "proprio"}

    def send_action(self, action):
        self.observation, *_, info = self.env.step(np.array([action[key] for key in self.action_features]))
        self.failures.append(info["failure"])


def create_pipeline(step):
    pipeline = make_default_robot_action_processor()
    pipeline.steps.append(step)
    return pipeline


def test_the_manuals_loop_prevents_a_collision(dubins_env, load_pretrained, monkeypatch):
    (code,) = re.findall(r"```py\n(.*?)```", MANUAL_PATH.read_text("utf-8"), re.DOTALL)
    for is_shadow in (True, False):
        robot = SimulatedRobot(dubins_env, ["turn.vel"], {"state": [-1.2, 0.6, 0]})
        safety_filter = load_pretrained("dubins", shadow=is_shadow)
        with monkeypatch.context() as patch:
            patch.setattr(SafetyFilter, "load", lambda source, result=safety_filter: result)
            exec(code, {"robot": robot, "step_count": 40, "get_action": lambda observation: {"turn.vel": 0.0}})
        assert any(robot.failures) == is_shadow


def test_actions_are_matched_by_the_names_that_the_filter_stores(bag_env, load_pretrained):
    safety_filter, reference_filter = load_pretrained("bag"), load_pretrained("bag")
    safety_filter.spec = replace(safety_filter.spec, action_names=ACTION_KEYS)
    robot, action = SimulatedRobot(bag_env, ACTION_KEYS[::-1]), np.linspace(-0.9, 1, 7)
    pipeline = create_pipeline(SafetyFilterStep(safety_filter, robot))
    result = pipeline((dict(zip(ACTION_KEYS[::-1], action[::-1], strict=True)), robot.get_observation()))
    assert [result[key] for key in ACTION_KEYS] == reference_filter(robot.observation, action).action.tolist()


def test_a_reset_or_a_pause_starts_an_episode(dubins_env, dubins_filter):
    robot, clock = SimulatedRobot(dubins_env, ["turn.vel"]), SimpleNamespace(seconds=0)
    dubins_filter.clock = lambda: clock.seconds
    pipeline = create_pipeline(step := SafetyFilterStep(dubins_filter, robot, episode_timeout=2))

    def compute_value(elapsed_seconds):
        clock.seconds += elapsed_seconds
        pipeline(({"turn.vel": 1.0}, robot.get_observation()))
        return step.decision.value

    initial_value = compute_value(0)
    assert compute_value(1) != initial_value == compute_value(3)
    pipeline.reset()
    assert step.decision is None and compute_value(0) == initial_value


def test_mismatched_keys_raise_value_error(dubins_env, dubins_filter):
    with pytest.raises(ValueError, match="robot must have the filter's 1 action dimensions"):
        SafetyFilterStep(dubins_filter, SimulatedRobot(dubins_env, ACTION_KEYS))
    robot = SimulatedRobot(dubins_env, ["turn.vel"])
    with pytest.raises(ValueError, match=r"action_keys must list \['turn.vel'\]"):
        SafetyFilterStep(dubins_filter, robot, ["steer"])
    pipeline = create_pipeline(SafetyFilterStep(dubins_filter, robot))
    with pytest.raises(ValueError, match="action must have the keys"):
        pipeline(({"turn.vel": 0.0, "speed.vel": 1.0}, robot.get_observation()))
    with pytest.raises(ValueError, match=r"must contain the key 'joint_0\.pos'"):
        pipeline(({"turn.vel": 0.0}, {"image": robot.observation["image"]}))
