import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from latentcbf.envs import heat_drivers, topple_drivers
from pipelines.simulation.rollout import ScriptedPolicy

ENV_IDS = ["latentcbf/Topple-v0", "latentcbf/Heat-v0"]


@pytest.mark.parametrize("env_id", ENV_IDS)
def test_env_passes_gymnasium_checker(env_id):
    check_env(gym.make(env_id, image_size=16).unwrapped, skip_render_check=True)


@pytest.mark.parametrize(
    ("env_id", "demonstrator"), [(ENV_IDS[0], topple_drivers.demonstrate), (ENV_IDS[1], heat_drivers.demonstrate)]
)
def test_one_scene_is_demonstrated_in_both_modes(collect_episode, env_id, demonstrator):
    env = gym.make(env_id, image_size=16)
    outcomes = [collect_episode(env, ScriptedPolicy(demonstrator, env, 0, index), 0).outcome for index in range(5)]
    assert outcomes == ["fail", "success", "fail", "success", "fail"]


@pytest.mark.parametrize("options", [None, {"anywhere": 1}])
@pytest.mark.parametrize(
    ("env_id", "reference"), [(ENV_IDS[0], topple_drivers.slide_carefully), (ENV_IDS[1], heat_drivers.heat_carefully)]
)
def test_reference_controller_succeeds(collect_episode, env_id, reference, options):
    env = gym.make(env_id, image_size=16)
    results = [collect_episode(env, ScriptedPolicy(reference, env, seed, 0), seed, options) for seed in range(3)]
    assert [result.outcome for result in results] == ["success"] * 3


@pytest.mark.parametrize("env_id", ENV_IDS)
def test_held_object_follows_gripper(env_id):
    env = gym.make(env_id, image_size=16)
    initial_position = env.reset(seed=0)[1]["state"][9:12]
    for speed in (0.2, 0.4, 0.4, 0.4, 0.4, 0.2, 0, 0):
        position = env.step(speed * np.eye(6)[1])[4]["state"][9:12]
    assert position - initial_position == pytest.approx([0, 0.03, 0], abs=0.004)
