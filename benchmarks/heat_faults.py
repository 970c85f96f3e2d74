"""Count burns under the pretrained heat filter, when the policy holds position and one input stays invalid.

python benchmarks/heat_faults.py
"""

import logging
from itertools import product

import gymnasium as gym
import numpy as np

from latentcbf import SafetyFilter

SEEDS = range(100, 110)


def run_faulty_episode(env, safety_filter, seed, faulty_input, fault_start_step):
    """Return the last `info`. `faulty_input`, "action" or "thermal", is NaN from `fault_start_step` on."""
    (observation, info), step, is_done = env.reset(seed=seed), 0, False
    while not (is_done or info["failure"]):
        action = np.zeros(6)
        if step >= fault_start_step:
            (action if faulty_input == "action" else observation["thermal"])[:] = np.nan
        observation, _, terminated, truncated, info = env.step(safety_filter(observation, action).action)
        step, is_done = step + 1, terminated or truncated
    return info


if __name__ == "__main__":
    logging.getLogger("latentcbf").setLevel(logging.ERROR)
    heat_env, heat_filter = gym.make("latentcbf/Heat-v0"), SafetyFilter.load("pretrained:heat")
    for fault in product(("action", "thermal"), (3, 15)):
        burn_count = sum(run_faulty_episode(heat_env, heat_filter.copy(), seed, *fault)["failure"] for seed in SEEDS)
        print(f"NaN {fault[0]} from step {fault[1]}: {burn_count} burns in {len(SEEDS)} episodes")
