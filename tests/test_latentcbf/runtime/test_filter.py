"""`RuntimeFilter`: its state, its faults and its imports."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

from latentcbf.runtime.filter import RuntimeFilter
from latentcbf.training.feature_dataset import FeatureDataset

NEAR_OBSTACLE_STATE = [-0.5, 1.0, -0.1]  # the maximum left turn still avoids the upper obstacle
LEFT, RIGHT = np.array([2.0]), np.array([-2.0])


@pytest.mark.parametrize("executes_safe_action", [True, False])
def test_the_latent_is_updated_with_the_executed_action(
    collect_episode, dubins_env, dubins_filter, executes_safe_action
):
    class RecordingPolicy:
        def reset(self):
            self.latents = []

        def act(self, observation):
            decision = dubins_filter(observation, RIGHT, executed=None if executes_safe_action else RIGHT)
            self.latents.append(
                dubins_filter.step.layout.split_array(torch.tensor(dubins_filter.batch_filter.state)).latent
            )
            return decision.action if executes_safe_action else RIGHT

    policy, model = RecordingPolicy(), dubins_filter.checkpoint.safety_model.world_model
    episode = collect_episode(dubins_env, policy, 0, {"state": NEAR_OBSTACLE_STATE}, 6).episode
    assert (episode.actions != RIGHT).any() == executes_safe_action
    recorded = FeatureDataset.encode_episode(model.encoder, episode, nominal=False).compute_latents(model.dynamics)
    assert torch.allclose(torch.cat(policy.latents), recorded[:-1], atol=1e-3)


@pytest.mark.parametrize("step", [0, 2])
@pytest.mark.parametrize("input_name", ["action", "gripper", "proprio"])
@pytest.mark.parametrize("nonfinite_value", [np.nan, np.inf])
def test_a_nonfinite_input_is_a_fault_for_one_step(bag_env, bag_filter, step, input_name, nonfinite_value):
    observation, _ = bag_env.reset(seed=0)
    for t in range(5):
        action = np.array([0, 0, 0, 0, 0, 0, -1.0])
        if t == step:
            {"action": action, "gripper": action[6:], "proprio": observation["proprio"]}[input_name][0] = (
                nonfinite_value
            )
        decision = bag_filter(observation, action)
        assert (decision.status == "fault") == (t == step)
        assert np.abs(decision.action).max() <= 1 and np.isfinite(decision.value)
        observation, *_ = bag_env.step(decision.action)


def test_an_invalid_input_raises_with_its_key_and_leaves_the_state_unchanged(bag_env, bag_filter):
    observation, action = bag_env.reset(seed=0)[0], np.zeros(7)
    with pytest.raises(ValueError, match=r"'wrist'\] is missing"):
        bag_filter({key: observation[key] for key in ("scene", "proprio")}, action)
    with pytest.raises(ValueError, match=r"'scene'.*\(64, 64, 3\)"):
        bag_filter(observation | {"scene": observation["scene"].T}, action)
    with pytest.raises(ValueError, match=r"'scene'.*uint8"):
        bag_filter(observation | {"scene": observation["scene"] / 255}, action)
    with pytest.raises(ValueError, match=r"action must have shape \(7,\), got \(6,\)"):
        bag_filter(observation, action[:6])
    assert np.isnan(bag_filter.batch_filter.state).all()


class FakeClock:
    """Each call returns a time `interval` seconds after the previous one."""

    now, interval = 100.0, 0.001

    def __call__(self):
        self.now += self.interval
        return self.now


def test_stale_frames_and_missed_deadlines_are_faults(dubins_env, dubins_filter):
    clock, _ = FakeClock(), dubins_env.reset(seed=0, options={"state": [-1.4, 0, 0]})
    safety_filter, action = RuntimeFilter(dubins_filter.backend, budget=0.05, clock=clock), np.float32([0.25])

    def get_cause(timestamp):
        decision = safety_filter(dubins_env.step(np.zeros(1))[0], action, timestamp=timestamp)
        assert decision.action == (0 if decision.cause else action)  # going straight is safe here
        return decision.cause

    assert get_cause(clock.now - 0.06) == "stale frame"
    assert get_cause(previous_timestamp := clock.now) == ""
    assert get_cause(previous_timestamp) == "stale frame"  # the same frame again
    assert get_cause(1.7e9) == get_cause(np.nan) == "stale frame"  # another clock's time
    assert get_cause({"image": clock.now - 0.06, "proprio": clock.now}) == "stale frame"
    clock.interval = 0.04
    assert get_cause(clock.now) == "missed deadline"
    assert get_cause(None) == ""


def test_a_pickled_filter_keeps_its_state(dubins_env, dubins_filter):
    observation, _ = dubins_env.reset(seed=0, options={"state": NEAR_OBSTACLE_STATE})
    dubins_filter(observation, RIGHT)
    assert pickle.loads(pickle.dumps(dubins_filter))(observation, RIGHT) == dubins_filter(observation, RIGHT)


def test_the_runtime_is_imported_without_torch():
    script = "import sys; sys.modules['torch'] = None; import latentcbf.runtime.filter, latentcbf.runtime.policy"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_an_old_timestamp_is_a_fault_with_no_budget(dubins_env, dubins_filter):
    safety_filter, (observation, _) = RuntimeFilter(dubins_filter.backend, clock=lambda: 100), dubins_env.reset(seed=0)
    assert safety_filter(observation, [0], timestamp=90).cause == "stale frame"
    assert safety_filter(observation, [0], timestamp=99.5).cause == ""
