import gymnasium as gym
import numpy as np
import pytest

from latentcbf.envs.heat import BURN_TEMPERATURE, MAX_SENSOR_TEMPERATURE, ROOM_TEMPERATURE

HOLD_ACTION, LIFT_ACTION = np.zeros(6), np.eye(6)[2]


@pytest.fixture
def heat_env():
    env = gym.make("latentcbf/Heat-v0")
    env.reset(seed=0)
    return env


def hold_until_temperature(env, milk_temperature):
    while env.unwrapped.milk_temperature < milk_temperature:
        observation, *_, info = env.step(HOLD_ACTION)
    return observation, info


def test_holding_position_burns_milk(heat_env):
    assert any(heat_env.step(HOLD_ACTION)[4]["failure"] for _ in range(60))


@pytest.mark.parametrize(
    ("lift_temperature", "expected_failure", "expected_success"),
    [(40, False, False), (65, False, True), (82, True, False)],
)
def test_lift_time_determines_outcome(heat_env, lift_temperature, expected_failure, expected_success):
    assert not hold_until_temperature(heat_env, lift_temperature)[1]["failure"]
    infos = [heat_env.step(action)[4] for action in [LIFT_ACTION] * 6 + [HOLD_ACTION] * 14]
    assert (infos[-1]["failure"], infos[-1]["success"]) == (expected_failure, expected_success)
    assert infos[-1]["state"][-1] > lift_temperature + 4


def test_only_thermal_image_shows_temperature_before_burn(heat_env):
    env = heat_env.unwrapped
    cold_observation = env.compute_observation()
    env.base_temperature, env.milk_temperature = 100, 84
    hot_observation = env.compute_observation()
    assert np.array_equal(cold_observation["scene"], hot_observation["scene"])
    assert set(hot_observation["thermal"].flat) == {ROOM_TEMPERATURE, 84, 100, MAX_SENSOR_TEMPERATURE}


def test_burn_darkens_milk_until_reset(heat_env):
    def count_milk_pixels(observation):
        red, green, blue = observation["scene"].astype(int).transpose(2, 0, 1)
        return ((red > 200) & (green > 200) & (red - blue > 30)).sum()

    assert count_milk_pixels(hold_until_temperature(heat_env, BURN_TEMPERATURE - 4)[0]) > 30
    assert count_milk_pixels(hold_until_temperature(heat_env, BURN_TEMPERATURE)[0]) == 0
    assert count_milk_pixels(heat_env.reset(seed=0)[0]) > 30
