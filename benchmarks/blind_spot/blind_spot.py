"""Dubins, with a region that no training episode enters. Print how often the filtered car enters it.

latentcbf run task=benchmarks/blind_spot/task.yaml policy=pretrained:dubins familiarity.enabled=true
python benchmarks/blind_spot/blind_spot.py runs/blind_spot/filter 0  # the evaluation seed
"""

import sys

import gymnasium as gym
import numpy as np

from latentcbf.envs.dubins import Dubins

REGION_CORNERS = np.array([[-0.7, 0.75], [0.9, 9]])  # the far side of the upper disc, and the route around it


def is_in_excluded_region(states: np.ndarray) -> np.ndarray:
    """Return whether each of `states` (..., 2 or 3) lies in the excluded region."""
    return ((states[..., :2] > REGION_CORNERS[0]) & (states[..., :2] < REGION_CORNERS[1])).all(axis=-1)


class BlindSpot(Dubins):
    """An episode starts outside the region, and is truncated at its boundary."""

    def reset(self, *, seed=None, options=None):
        observation, info = super().reset(seed=seed, options=options)
        while is_in_excluded_region(self.state):
            observation, info = super().reset(options=options)
        return observation, info

    def step(self, action):
        observation, reward, terminated, _, info = super().step(action)
        return observation, reward, terminated, bool(is_in_excluded_region(self.state)), info


gym.register("BlindSpot-v0", BlindSpot, max_episode_steps=200)

if __name__ == "__main__":
    from pipelines.evaluation.runner import EpisodeEvaluator

    for scripted_policy in (None, "latentcbf.envs.dubins_drivers.ram"):
        evaluator = EpisodeEvaluator(
            gym.make("latentcbf/Dubins-v0"), "pretrained:dubins", sys.argv[1], int(sys.argv[2]), scripted_policy
        )
        results = [evaluator("cbf", index) for index in range(200)]
        rates = {outcome: np.mean([result.outcome == outcome for result in results]) for outcome in ("fail", "success")}
        rates["entered the region"] = np.mean([is_in_excluded_region(result.trace).any() for result in results])
        print(scripted_policy or "policy", *(f"{name} {rate:.1%}" for name, rate in rates.items()), sep="; ")
