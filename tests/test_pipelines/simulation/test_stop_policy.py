from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from latentcbf import SafetyFilter
from pipelines.evaluation.runner import InstrumentedPolicy
from pipelines.simulation.stop_policy import StopPolicy


def build_constant_policy(action):
    return SimpleNamespace(reset=lambda: None, act=lambda observation: np.array(action, np.float32))


def test_the_policy_holds_exactly_when_the_margin_is_below_the_threshold(dubins_env, dubins_filter):
    reference = dubins_filter.copy()
    policy = StopPolicy(build_constant_policy([0.1]), dubins_filter, threshold=0.1)
    observation, _ = dubins_env.reset(seed=0, options={"state": [-1.4, 0.6, 0]})
    policy.reset()
    actions = []
    for _ in range(35):
        expected_margin = reference(observation, [0.1], executed=actions[-1] if actions else None).margin
        actions.append(policy.act(observation))
        assert policy.margin == pytest.approx(expected_margin, abs=1e-4)
        assert actions[-1] == pytest.approx([0 if policy.margin < 0.1 else 0.1])
        observation, *_ = dubins_env.step(actions[-1])
    assert len(np.unique(actions)) == 2


def test_holding_stops_the_arm_and_keeps_the_grip(bag_env, bag_filter):
    observation, _ = bag_env.reset(seed=0)
    (gripper_index,), action = bag_filter.spec.binary_actions, bag_env.action_space.high
    policy = StopPolicy(build_constant_policy(action), bag_filter, threshold=-np.inf)
    policy.reset()
    assert np.array_equal(policy.act(observation), action)
    policy.policy, policy.threshold = build_constant_policy(bag_env.action_space.low), np.inf
    assert np.array_equal(policy.act(observation), action * (np.arange(len(action)) == gripper_index))


@pytest.mark.parametrize(("stop_threshold", "expected"), [(None, 0.25), (0.0, 0.0), (0.5, 0.5)])
def test_the_threshold_defaults_to_the_value_threshold(dubins_filter, stop_threshold, expected):
    thresholds = replace(dubins_filter.checkpoint.thresholds, value_threshold=0.25, stop_threshold=stop_threshold)
    safety_filter = SafetyFilter(replace(dubins_filter.checkpoint, thresholds=thresholds))
    assert InstrumentedPolicy(build_constant_policy([0]), safety_filter, "stop").filtered_policy.threshold == expected
