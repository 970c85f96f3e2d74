"""Exploration for a task with no scripted exploration policy: the nominal policy, alternating with perturbations.

The policy's own rollouts do not show the effect of stopping or of turning away, which the fallback policy needs.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Self

import gymnasium as gym
import numpy as np

from latentcbf.training.time_scale import TimeScale
from pipelines.simulation.rollout import ScriptedPolicy, derive_episode_seed, run_episode
from world_model.spec import RobotSpec

STYLE_PROBABILITIES = (0.4, 0.15, 0.15, 0.3)  # in the order of `Style`
PARTIAL_OVERRIDE_PROBABILITY = 0.3
PROBE_EPISODE_COUNT = 10


class Style(IntEnum):
    """The source of the actions in one segment of an episode."""

    POLICY = 0
    NOISY_POLICY = 1
    HOLD = 2
    CONSTANT = 3


@dataclass(frozen=True)
class PolicyProfile:
    """The scales of exploration, measured on a few episodes of the policy."""

    time_scale: float  # steps
    step_limit: int  # of an exploration episode
    target_step: np.ndarray  # (A,) a large change of each action dimension in one step

    @classmethod
    def from_policy(cls, env: gym.Env, spec: RobotSpec, policy: Any, seed: int, step_limit: int | None) -> Self:
        """Measure `policy`, which may be an `ActionScript`, in `env`. `step_limit` replaces the measured limit."""
        episodes = []
        for index in range(PROBE_EPISODE_COUNT):
            episode_seed = derive_episode_seed("probe", seed, index)
            episode_policy = policy if hasattr(policy, "act") else ScriptedPolicy(policy, env, episode_seed, index)
            episodes.append(run_episode(env, spec, episode_policy, episode_seed, None, step_limit).episode)
        steps = TimeScale.from_episodes(episodes).steps
        changes = np.abs(np.concatenate([np.diff(e.actions, axis=0, prepend=e.actions[:1]) for e in episodes]))
        min_step = 1e-3 * np.subtract(spec.action_high, spec.action_low)
        step_limit = step_limit or round(max(2 * steps, np.quantile([*map(len, episodes)], 0.8)))
        return cls(steps, step_limit, np.maximum(np.quantile(changes, 0.95, axis=0), min_step))


class PerturbedPolicy:
    """Follows `policy` for a random part of an episode, then switches styles at log-uniform intervals.

    A random action in every dimension soon ends an episode, before a slow effect such as braking has shown. So some
    segments are longer, and override only a few dimensions while the policy controls the others.
    """

    def __init__(self, policy: Any, spec: RobotSpec, profile: PolicyProfile, seed: int) -> None:
        self.policy, self.rng, self.time_scale = policy, np.random.default_rng(seed), profile.time_scale
        self.low, self.high = np.array([spec.action_low, spec.action_high])
        self.absolute, self.binary = spec.create_mask(spec.absolute_actions), spec.create_mask(spec.binary_actions)
        self.scale = np.where(self.absolute, profile.target_step, (self.high - self.low) / 2) * ~self.binary
        self.midpoint = (self.low + self.high) / 2

    def reset(self) -> None:
        """Start an episode with a segment of the policy."""
        self.policy.reset()
        self.previous_action: np.ndarray | None = None
        self.is_policy_dimension = np.zeros(len(self.scale), bool)  # in a segment of constant actions
        self.style, self.remaining_steps = Style.POLICY, 1 + int(self.rng.random() ** 1.5 * self.time_scale)

    def act(self, observation: Any) -> np.ndarray:
        """Return the next action (A,), in the robot's units."""
        if self.remaining_steps == 0:
            self._start_segment()
        self.remaining_steps -= 1
        previous = self.previous_action
        if previous is None or self.style in (Style.POLICY, Style.NOISY_POLICY):
            action = self.policy.act(observation)
            action = action + (self.style == Style.NOISY_POLICY) * self.rng.normal(0, 0.4 * self.scale)
        else:
            origin = np.where(self.absolute | self.binary, previous, (self.style == Style.CONSTANT) * self.midpoint)
            action = origin + self.offset
            if self.is_policy_dimension.any():
                action = np.where(self.is_policy_dimension, self.policy.act(observation), action)
        if previous is not None:
            action = np.where(self.absolute, action.clip(previous - 2 * self.scale, previous + 2 * self.scale), action)
        self.previous_action = action.clip(self.low, self.high)
        return self.previous_action

    def _start_segment(self) -> None:
        self.policy.reset()  # its queued actions assume that the earlier ones were executed
        self.style = Style(self.rng.choice(len(Style), p=STYLE_PROBABILITIES))
        steps = max(self.time_scale / 3, 3) ** self.rng.random() + (self.style == Style.POLICY) * self.time_scale / 10
        self.is_policy_dimension[:], continuous = False, np.flatnonzero(~self.binary)
        if len(continuous) > 1 and self.rng.random() < PARTIAL_OVERRIDE_PROBABILITY:
            self.style, steps = Style.CONSTANT, self.time_scale * 4 ** -self.rng.random()
            overridden = self.rng.choice(continuous, self.rng.integers(1, len(continuous) // 2 + 1), replace=False)
            self.is_policy_dimension = ~np.isin(np.arange(len(self.scale)), overridden)
        self.remaining_steps = max(round(steps), 1)
        self.offset = self.rng.uniform(-1.2, 1.2, len(self.scale)) * self.scale * (self.style == Style.CONSTANT)
