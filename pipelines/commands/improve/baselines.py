"""Stable-Baselines3's learners at their default settings, on the actor's features and the environment's reward."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch

from latentcbf.improved_policy import FeatureTracker, ImprovedPolicy
from pipelines.commands.improve.history import EpisodeRecord


class FeatureWrapper(gym.Wrapper):
    """Gives an agent the state that the actor of `policy` reads and normalised actions, and records its episodes."""

    def __init__(self, env: gym.Env, policy: ImprovedPolicy) -> None:
        super().__init__(env)
        self.tracker, self.actor, self.records = FeatureTracker(policy.world_model), policy.actor, list[EpisodeRecord]()
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (self.actor.state_size,))
        self.action_space = gym.spaces.Box(-1, 1, (self.tracker.spec.action_size,))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        self.tracker.reset()
        self.infos: list[dict] = []
        return self._encode_state(self.env.reset(seed=seed, options=options)[0]), {}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        observation, reward, terminated, truncated, info = self.env.step(
            self.tracker.create_command(torch.tensor(action))
        )
        self.infos.append(info)
        if "safety" in info:
            self.tracker.previous_command = torch.tensor(info["safety"].action)
        if terminated or truncated:
            failed = any(step["failure"] for step in self.infos)
            succeeded = not failed and any(step.get("success", step.get("is_success", True)) for step in self.infos)
            intervention_rate = np.mean(["safety" in step and step["safety"].intervened for step in self.infos]).item()
            self.records.append(EpisodeRecord(len(self.infos), failed, succeeded, intervention_rate))
        return self._encode_state(observation), reward, terminated, truncated, {}

    def _encode_state(self, observation: Any) -> np.ndarray:
        features = self.tracker.encode_observation(observation)
        return self.actor.create_state(features, self.tracker.background)[0].numpy()


def train_baseline(name: str, env: gym.Env, policy: ImprovedPolicy, step_count: int, seed: int) -> list[EpisodeRecord]:
    """Train the algorithm `name`, "ppo" or "sac", for at least `step_count` steps, and return its episodes."""
    from stable_baselines3 import PPO, SAC

    wrapper = FeatureWrapper(env, policy)
    (PPO if name == "ppo" else SAC)("MlpPolicy", wrapper, seed=seed, device="cpu").learn(step_count)
    return wrapper.records
