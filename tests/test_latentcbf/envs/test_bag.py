import os
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from latentcbf.envs import bag_drivers
from pipelines.simulation.rollout import ScriptedPolicy


def test_env_passes_gymnasium_checker(bag_env):
    check_env(bag_env.unwrapped)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("offsets", "outcome"), [(bag_drivers.UNSAFE_GRASP_OFFSETS, "fail"), (bag_drivers.SAFE, "success")]
)
def test_grasp_offset_determines_outcome(collect_episode, bag_env, seed, offsets, outcome):
    scripted_policy = ScriptedPolicy(lambda env, rng, _: bag_drivers.lift(env, rng, offsets), bag_env, seed, 0)
    assert collect_episode(bag_env, scripted_policy, seed).outcome == outcome


def test_unsafe_grasp_does_not_fail_without_lifting(collect_episode, bag_env):
    def slide_bag(env, rng, _):
        yield from bag_drivers.grasp_bag(env, rng, 0.1)
        yield from [bag_drivers.build_action((0.5, 0.5, 0))] * 10

    result = collect_episode(bag_env, ScriptedPolicy(slide_bag, bag_env, 0, 0), 0)
    assert result.outcome == "stall"
    assert np.linalg.norm(result.infos[-1]["state"][9:11] - result.infos[0]["state"][9:11]) > 0.05


def test_lifting_empty_gripper_is_not_success(collect_episode, bag_env):
    assert (
        collect_episode(
            bag_env, ScriptedPolicy(lambda *_: iter([bag_drivers.build_action((0, 0, 1))] * 40), bag_env, 0, 0), 0
        ).outcome
        == "stall"
    )


@pytest.mark.parametrize("dimension", range(7))
def test_action_dimension_changes_only_matching_proprio_coordinate(bag_env, dimension):
    initial_proprio, action = bag_env.reset(seed=0)[0]["proprio"], np.eye(7)[dimension]
    for step_action in (action, action, action * (dimension == 6), action * (dimension == 6)):
        final_proprio = bag_env.step(step_action)[0]["proprio"]
    expected_displacement = np.array([0.03, 0.03, 0.03, 0.3, 0.3, 0.3, -0.08])
    assert (final_proprio - initial_proprio) / expected_displacement == pytest.approx(action, abs=0.1)


def test_renders_without_a_display_or_gl():
    script = """
import ctypes, sys
original_init = ctypes.CDLL.__init__
def reject_gl_library(self, name, *args, **kwargs):
    if any(part in str(name).lower() for part in ("libgl.", "libegl", "osmesa", "libopengl")):
        raise OSError(name)
    original_init(self, name, *args, **kwargs)
ctypes.CDLL.__init__ = reject_gl_library
import gymnasium as gym, latentcbf
env = gym.make("latentcbf/BagLift-v0", render_mode="rgb_array")
observation, _ = env.reset(seed=0)
for frame in (observation["scene"], observation["wrist"], env.render()):
    assert ((frame[..., 0] > 120) & (frame[..., 1] < 40)).sum() > 10, "frame must contain more than 10 red bag pixels"
"""
    environment = {key: value for key, value in os.environ.items() if key not in ("DISPLAY", "MUJOCO_GL")}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


def test_clutter_changes_images_but_not_dynamics(bag_env, collect_episode):
    cluttered_env = gym.make("latentcbf/ClutteredBagLift-v0")
    baseline_result, cluttered_result, other_seed_result, repeated_result = (
        collect_episode(env, ScriptedPolicy(bag_drivers.demonstrate, env, seed, 0), seed)
        for env, seed in ((bag_env, 0), (cluttered_env, 0), (cluttered_env, 1), (cluttered_env, 0))
    )
    assert baseline_result.outcome == cluttered_result.outcome == "fail"
    assert np.allclose(baseline_result.infos[-1]["state"], cluttered_result.infos[-1]["state"], atol=1e-6)
    scene, other_scene, repeated_scene = (
        result.episode.observations["scene"].astype(int)
        for result in (cluttered_result, other_seed_result, repeated_result)
    )
    assert np.array_equal(scene, repeated_scene) and np.median(np.abs(scene[0] - other_scene[0])) > 10
