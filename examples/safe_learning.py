"""Train a Stable-Baselines3 agent on Dubins in three ways. The agent observes the state, and the filter the images.

    pip install stable-baselines3
    python examples/safe_learning.py

unguarded   no filter; a collision is penalised
shaped      the filter runs in shadow mode; an action that violates the barrier condition is also penalised
filtered    the filter corrects the actions; each correction is penalised, so the agent learns to avoid them
"""

import argparse
import logging

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import PPO

from latentcbf import SafetyFilter, SafetyWrapper

GOAL_REWARD, FAILURE_PENALTY = 5, 2
CORRECTION_PENALTIES = {"unguarded": 0, "shaped": 0.05, "filtered": 0.25}  # per rad/s of the filter's correction


class AgentWrapper(gym.Wrapper):
    """Gives the agent state observations, actions in [-1, 1], and a reward for reducing the distance to the goal."""

    def __init__(self, env: gym.Env, correction_penalty: float) -> None:
        super().__init__(env)
        self.correction_penalty = correction_penalty
        self.observation_space, self.action_space = gym.spaces.Box(-4, 4, (6,)), gym.spaces.Box(-1, 1, (1,))
        self.episodes: list[dict] = []

    def reset(self, *, seed=None, options=None):
        _, info = self.env.reset(seed=seed, options=options)
        self.is_corrected = []
        return self.observe_state(info), {}

    def step(self, action):
        previous_distance, turn_rate = self.goal_distance, 2 * action
        _, _, terminated, truncated, info = self.env.step(turn_rate)
        state = self.observe_state(info)
        correction = abs(info["safety"].safe_action - turn_rate).item() if "safety" in info else 0
        has_failed = info["failure"] or (terminated and not info["success"])  # a collision, or leaving the arena
        reward = previous_distance - self.goal_distance + GOAL_REWARD * info["success"] - FAILURE_PENALTY * has_failed
        self.is_corrected.append(correction > 0)
        terminated |= info["failure"]
        if terminated or truncated:
            self.episodes.append({key: info[key] for key in ("failure", "success")} | {"corrected": self.is_corrected})
        return state, reward - self.correction_penalty * correction, terminated, truncated, {}

    def observe_state(self, info: dict) -> np.ndarray:
        """Update `goal_distance`, and return the car's pose and the goal's position in the car's frame (6,)."""
        (x, y, heading), goal_offset = info["state"], complex(*(info["goal"] - info["state"][:2]))
        self.goal_distance, local_goal = abs(goal_offset), goal_offset * np.exp(-1j * heading)
        return np.float32([x, y, np.cos(heading), np.sin(heading), local_goal.real, local_goal.imag])


def create_env(variant: str) -> AgentWrapper:
    """Return the environment for `variant`, a key of `CORRECTION_PENALTIES`."""
    env = gym.make("latentcbf/Dubins-v0")
    if variant != "unguarded":
        env = SafetyWrapper(env, SafetyFilter.load("pretrained:dubins", shadow=variant == "shaped"))
    return AgentWrapper(env, CORRECTION_PENALTIES[variant])


def evaluate_agent(agent: PPO, env: AgentWrapper, episode_count: int) -> str:
    """Return the success and failure rates of the deterministic `agent`, as text."""
    for seed in range(episode_count):
        (state, _), done = env.reset(seed=10**6 + seed), False
        while not done:
            state, _, terminated, truncated, _ = env.step(agent.predict(state, deterministic=True)[0])
            done = terminated or truncated
    return ", ".join(f"{key} {np.mean([e[key] for e in env.episodes]):.1%}" for key in ("success", "failure"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--ways", dest="variants", nargs="+", choices=CORRECTION_PENALTIES, default=CORRECTION_PENALTIES
    )
    parser.add_argument("--steps", type=int, default=150_000, help="training steps")
    parser.add_argument("--tests", type=int, default=200, help="evaluation episodes")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("latentcbf").setLevel(logging.ERROR)  # shadow mode logs a warning for every unsafe action
    for variant in arguments.variants:
        env = create_env(variant)
        agent = PPO("MlpPolicy", env, 1e-3, n_steps=1024, batch_size=256, gamma=0.98, seed=arguments.seed, device="cpu")
        agent.learn(arguments.steps)
        failure_count = sum(episode["failure"] for episode in env.episodes)
        print(f"{variant}: {failure_count} failures in {len(env.episodes)} training episodes")
        print(f"  after training, unfiltered: {evaluate_agent(agent, create_env('unguarded'), arguments.tests)}")
        if variant == "filtered":
            print(f"  after training, filtered: {evaluate_agent(agent, create_env(variant), arguments.tests)}")
            quarters = np.array_split(np.concatenate([e["corrected"] for e in env.episodes]), 4)
            print("  steps corrected, by quarter of training:", *(f"{quarter.mean():.1%}" for quarter in quarters))
