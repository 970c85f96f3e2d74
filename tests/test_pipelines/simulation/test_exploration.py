from itertools import groupby
from types import SimpleNamespace

import numpy as np

from pipelines.simulation.exploration import PerturbedPolicy, PolicyProfile
from world_model.spec import RobotSpec

VELOCITY, TARGET, GRIPPER = range(3)
SPEC = RobotSpec({}, 0, [-1.0, 0, 0], [3.0, 500, 1], [GRIPPER], [TARGET])
PROFILE = PolicyProfile(time_scale=30, step_limit=60, target_step=np.array([0.1, 5, 1]))
NOMINAL = np.array([0.5, 250, 1])


def record_actions(seed):
    nominal_policy = SimpleNamespace(reset=lambda: None, act=lambda observation: NOMINAL.copy())
    policy = PerturbedPolicy(nominal_policy, SPEC, PROFILE, seed)
    policy.reset()
    return np.stack([policy.act({}) for _ in range(PROFILE.step_limit)])


def test_perturbed_actions_stay_within_the_robots_limits():
    actions = np.stack([*map(record_actions, range(40))])
    assert (actions >= SPEC.action_low).all() and (actions <= SPEC.action_high).all()
    assert np.abs(np.diff(actions[..., TARGET])).max() <= 2 * PROFILE.target_step[TARGET] + 1e-6
    assert (actions[..., GRIPPER] == NOMINAL[GRIPPER]).all()


def test_exploration_starts_with_the_policy_and_covers_stops_and_both_directions():
    actions = np.stack([*map(record_actions, range(40))])
    is_nominal, velocities = (actions == NOMINAL).all(axis=2), actions[..., VELOCITY]
    assert is_nominal[:, 0].all() and 0.1 < is_nominal.mean() < 0.9
    is_held = (velocities[:, 1:] == 0) & (np.diff(actions[..., TARGET]) == 0)
    assert is_held.mean() > 0.01 and (velocities.min(), velocities.max()) == (-1, 3)
    assert actions[..., TARGET].min() < 230 and actions[..., TARGET].max() > 270


def test_long_segments_override_some_dimensions_while_the_policy_controls_the_others():
    """The nominal action changes at every step, so only a dimension that the policy controls can equal it."""
    spec, step_count = RobotSpec({}, 0, [-1.0] * 4, [1.0] * 4, []), 3000
    nominal_actions = np.random.default_rng(0).uniform(-0.9, 0.9, (step_count, 4))
    nominal_policy = SimpleNamespace(reset=lambda: None, act=lambda step: nominal_actions[step].copy())
    profile = PolicyProfile(time_scale=30, step_limit=step_count, target_step=np.ones(4))
    policy = PerturbedPolicy(nominal_policy, spec, profile, seed=0)
    policy.reset()
    actions = np.stack([policy.act(step) for step in range(step_count)])
    overrides = np.where(actions == nominal_actions, np.inf, actions)  # constant within a partial override
    segments = [(np.isfinite(row), len([*steps])) for row, steps in groupby(map(tuple, overrides))]
    partial_segments = [(mask, length) for mask, length in segments if 0 < mask.sum() < 4]
    masks, lengths = map(np.array, zip(*partial_segments[:-1], strict=True))  # the last one may be truncated
    assert set(masks.sum(axis=1)) == {1, 2} and masks.any(axis=0).all()
    assert lengths.min() >= profile.time_scale // 4 and lengths.max() > 2 / 3 * profile.time_scale
    assert 0.2 < lengths.sum() / step_count < 0.8


def test_the_seed_determines_the_actions():
    assert np.array_equal(record_actions(1), record_actions(1))
    assert not np.array_equal(record_actions(1), record_actions(2))


def test_the_profile_measures_the_policys_episodes(dubins_env):
    spec = RobotSpec({"image": [*dubins_env.observation_space["image"].shape[:2]]}, 2, [-2.0], [2.0], [])
    policy = SimpleNamespace(reset=lambda: None, act=lambda observation: np.zeros(1))
    profile = PolicyProfile.from_policy(dubins_env, spec, policy, seed=0, step_limit=3)
    assert (profile.time_scale, profile.step_limit) == (4, 3)  # 3 actions give 4 observations
    assert profile.target_step > 0  # although the action is constant
