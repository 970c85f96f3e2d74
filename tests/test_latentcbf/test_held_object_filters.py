"""The pretrained filters of the tasks in which holding position is unsafe."""

import runpy
from pathlib import Path

import gymnasium as gym
import pytest

from latentcbf import FilteredPolicy
from policies import DiffusionPolicy

FAULT_BENCHMARK_PATH = Path(__file__).parents[2] / "benchmarks" / "heat_faults.py"


@pytest.mark.parametrize("task", ["topple", "heat"])
def test_cbf_completes_episodes_that_fail_unfiltered(load_pretrained, collect_episode, task):
    env, policy = gym.make(f"latentcbf/{task.title()}-v0"), DiffusionPolicy.load(f"pretrained:{task}")
    failing_seeds = [seed for seed in range(100, 106) if collect_episode(env, policy, seed).outcome == "fail"]
    assert len(failing_seeds) >= 2
    for seed in failing_seeds[:2]:
        filtered_policy = FilteredPolicy(policy, load_pretrained(task), lookahead=False)
        assert collect_episode(env, filtered_policy, seed).outcome == "success"


@pytest.mark.parametrize("faulty_input", ["action", "thermal"])
def test_persistent_fault_lifts_pot_off_plate(load_pretrained, faulty_input):
    run_faulty_episode = runpy.run_path(str(FAULT_BENCHMARK_PATH))["run_faulty_episode"]
    env = gym.make("latentcbf/Heat-v0")
    info = run_faulty_episode(env, load_pretrained("heat"), 100, faulty_input, fault_start_step=15)
    assert not info["failure"] and env.unwrapped.pot_offset[2] > 0.01
