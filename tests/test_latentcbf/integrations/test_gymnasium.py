"""The wrappers, compared with direct calls of the filter."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

from latentcbf import SafetyWrapper, VectorSafetyWrapper
from latentcbf.backends.tiling import MAX_TILE_SIZE

STRAIGHT, STEP_COUNT = np.zeros(1, np.float32), 150


def collect_reference_actions(safety_filter, seed):
    """Return the actions of consecutive episodes, with explicit calls of `reset`."""
    env, actions = gym.make("latentcbf/Dubins-v0"), []
    observation, _ = env.reset(seed=seed)
    safety_filter.reset()
    while len(actions) < STEP_COUNT:
        actions.append(safety_filter(observation, STRAIGHT).action)
        observation, _, terminated, truncated, _ = env.step(actions[-1])
        if terminated or truncated:
            observation, _ = env.reset()
            safety_filter.reset()
    return np.array(actions)


@pytest.mark.parametrize("autoreset", ["inside", "outside"])
def test_one_environment_is_filtered_and_reset(dubins_env, dubins_filter, autoreset):
    if autoreset == "inside":
        env = SafetyWrapper(gym.wrappers.Autoreset(dubins_env), dubins_filter)
    else:
        env = gym.wrappers.Autoreset(SafetyWrapper(dubins_env, dubins_filter))
    env.reset(seed=0)
    actions, has_ended = [], False
    while len(actions) < STEP_COUNT:
        _, _, terminated, truncated, info = env.step(STRAIGHT)
        actions += [] if has_ended else [info["safety"].action]
        has_ended = terminated or truncated
        assert not info["failure"]
    assert np.array_equal(actions, collect_reference_actions(dubins_filter, 0)) and np.any(actions)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_environment_decides_as_single_ones_do(dubins_filter, mode):
    envs = gym.make_vec("latentcbf/Dubins-v0", 3, "sync", {"autoreset_mode": mode})
    envs, actions = VectorSafetyWrapper(envs, dubins_filter), [[], [], []]
    envs.reset(seed=0)
    while min(map(len, actions)) < STEP_COUNT:
        _, _, terminated, truncated, info = envs.step(np.zeros((3, 1)))
        for robot in np.flatnonzero(info["_safety"]):
            actions[robot].append(info["safety"][robot].action)
        if mode == AutoresetMode.DISABLED and (terminated | truncated).any():
            envs.reset(options={"reset_mask": terminated | truncated})
    for robot, robot_actions in enumerate(actions):
        assert np.allclose(robot_actions[:STEP_COUNT], collect_reference_actions(dubins_filter, robot), atol=0.05)


def test_environments_that_share_a_filter_have_separate_states(dubins_filter):
    envs = gym.vector.SyncVectorEnv([lambda: SafetyWrapper(gym.make("latentcbf/Dubins-v0"), dubins_filter)] * 2)
    envs.reset(seed=0)
    actions = [envs.step(np.zeros((2, 1)))[4]["safety"][1].action for _ in range(25)]
    assert np.array_equal(actions, collect_reference_actions(dubins_filter, 1)[:25])


def test_a_wrapped_environment_is_rebuilt_from_its_spec(dubins_env, dubins_filter):
    env = gym.make(SafetyWrapper(dubins_env, dubins_filter).spec)
    env.reset(seed=0)
    assert isinstance(env, SafetyWrapper) and env.step(np.zeros(1))[4]["safety"].status != "fault"


def test_a_batch_of_overlapping_tiles_decides_as_single_filters_do(dubins_filter):
    robot_count = 2 * MAX_TILE_SIZE + 3
    envs = VectorSafetyWrapper(gym.make_vec("latentcbf/Dubins-v0", robot_count, "sync"), dubins_filter)
    observations, _ = envs.reset(seed=0)
    filters, statuses = [dubins_filter.copy() for _ in range(robot_count)], set()
    for actions in np.random.default_rng(0).uniform(-1, 1, (8, robot_count, 1)):
        next_observations, *_, info = envs.step(actions)
        for row, (safety_filter, decision) in enumerate(zip(filters, info["safety"], strict=True)):
            expected = safety_filter({key: array[row] for key, array in observations.items()}, actions[row])
            assert decision.action == pytest.approx(expected.action, abs=0.01)
            assert decision.value == pytest.approx(expected.value, abs=1e-3)
            statuses.add(decision.status)
        observations = next_observations
    assert statuses >= {"nominal", "corrected"}
