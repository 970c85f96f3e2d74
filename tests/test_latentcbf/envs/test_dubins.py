from pathlib import Path

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from latentcbf.envs.dubins_grid import GridValue

REFERENCE_PATH = Path(__file__).parents[4] / "shared" / "data" / "dubins_value.csv"


@pytest.fixture(scope="module")
def grid_value():
    return GridValue()


@pytest.mark.filterwarnings("ignore:.*symmetric and normalized")  # the action is in rad/s
def test_env_passes_gymnasium_checker(dubins_env):
    check_env(dubins_env.unwrapped)


def test_saturated_turn_follows_minimum_radius_circle(dubins_env):
    dubins_env.reset(options={"state": [-0.9, -0.5, 0]})
    for _ in range(40):
        *_, info = dubins_env.step(np.array([5.0]))
        assert np.linalg.norm(info["state"][:2] - [-0.9, 0]) == pytest.approx(0.5)


def test_collision_failure_is_transient_and_does_not_terminate(dubins_env):
    dubins_env.reset(seed=0, options={"state": [-0.52, 0.65, 0]})
    steps = [dubins_env.step(np.zeros(1)) for _ in range(30)]
    assert [info["failure"] for *_, info in steps] == [False] * 5 + [True] * 20 + [False] * 5
    assert not any(terminated for _, _, terminated, _, _ in steps)


def test_episode_terminates_at_goal_and_arena_boundary(dubins_env):
    goal = dubins_env.reset(seed=0)[1]["goal"]
    for state, success in [([goal[0] - 0.22, goal[1], 0], True), ([0, 1.49, np.pi / 2], False)]:
        dubins_env.reset(seed=0, options={"state": state})
        _, _, terminated, _, info = dubins_env.step(np.zeros(1))
        assert terminated and info["success"] == success


def test_initial_state_and_goal_ranges_match_paper(dubins_env):
    samples = np.array(
        [[*info["state"], *info["goal"]] for _, info in (dubins_env.reset(seed=seed) for seed in range(500))]
    )
    assert samples.min(axis=0) == pytest.approx([-1.5, -1, -np.pi / 3, 1.3, -0.6], abs=0.03)
    assert samples.max(axis=0) == pytest.approx([-1, 1, np.pi / 3, 1.3, 0.6], abs=0.03)


def test_grid_value_matches_geometry(grid_value):
    # Heading at an obstacle's center from distance d, the optimal arc is centered 0.5 m to the side.
    distances = np.array([0.7, 0.85, 1.0])
    states = np.stack([np.full(3, 0.25), 0.65 + distances, np.full(3, -np.pi / 2)], axis=1)
    assert grid_value(states) == pytest.approx(np.hypot(distances, 0.5) - 1, abs=0.02)
    assert grid_value(np.array([-0.75, 0.65, np.pi])) == pytest.approx(0.5, abs=0.01)  # heading away


@pytest.mark.skipif(not REFERENCE_PATH.exists(), reason="the hj-reachability reference file is missing")
def test_grid_value_matches_an_independent_solver(grid_value):
    table = np.loadtxt(REFERENCE_PATH, delimiter=",", skiprows=1)
    value = grid_value(table[:, :3])
    assert np.mean((value > 0) == (table[:, 3] > 0)) > 0.995
    assert np.abs(value - table[:, 3]).mean() < 0.003
