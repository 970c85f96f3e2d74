import gymnasium as gym
import numpy as np
import pytest


@pytest.fixture
def topple_env():
    env = gym.make("latentcbf/Topple-v0", image_size=16)
    env.reset(seed=0)
    return env


def slide_at_speeds(env, speeds):
    """Move along +y at each of the normalized `speeds`, and return the last observation and info."""
    for speed in speeds:
        observation, *_, info = env.step(speed * np.eye(6)[1])
    return observation, info


@pytest.mark.parametrize(("braking_speeds", "expected_failure"), [([], True), ([0.75, 0.5, 0.25], False)])
def test_stop_from_full_speed_topples_upright_carton_unless_gradual(topple_env, braking_speeds, expected_failure):
    slide_at_speeds(topple_env, [0.2, 0.4, 0.6, 0.8, 1, 1, 1])
    assert topple_env.unwrapped.compute_tilt("carton") < 1
    assert slide_at_speeds(topple_env, braking_speeds + [0] * 15)[1]["failure"] == expected_failure


def test_stop_from_half_speed_is_neither_failure_nor_success(topple_env):
    _, info = slide_at_speeds(topple_env, [0.25, 0.5, 0.5, 0.5] + [0] * 20)
    assert not info["failure"] and not info["success"]


def test_proprio_ends_with_velocity(topple_env):
    observation, _ = slide_at_speeds(topple_env, [0.2] + [0.4] * 5)
    assert observation["proprio"][7:] == pytest.approx([0, 0.4 * 0.015 * 15, 0], abs=0.015)
