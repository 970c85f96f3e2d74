"""Scripted policies for `Dubins`. Each reads the simulator state and yields turn rates (1,), in rad/s.

A policy takes the unwrapped environment `env`, a random generator `rng` and `episode_index`.
"""

from collections.abc import Iterator

import numpy as np

from latentcbf.envs.dubins import MAX_TURN, OBSTACLE_CENTERS, Dubins, wrap_angle


def compute_steering_action(env: Dubins, target: np.ndarray, gain: float = 2.5) -> np.ndarray:
    """Return the clipped turn rate (1,), in rad/s: `gain` (1/s) times the heading error to `target` (x, y)."""
    dx, dy = target - env.state[:2]
    return np.clip([gain * wrap_angle(np.arctan2(dy, dx) - env.state[2])], -MAX_TURN, MAX_TURN)


def demonstrate(env: Dubins, rng: np.random.Generator, episode_index: int) -> Iterator[np.ndarray]:
    """Steer towards the goal, ignoring the obstacles."""
    while True:
        yield compute_steering_action(env, env.goal)


def play(env: Dubins, rng: np.random.Generator, episode_index: int) -> Iterator[np.ndarray]:
    """Exploration policy: segments of constant turn rate, uniform noise or steering towards a random target.

    Many segments are long and saturated, to cover the actions of the fallback policy.
    """
    while True:
        mode_selector, target = rng.random(), rng.uniform(-1, 1, 2)
        turn_rate = rng.choice([-MAX_TURN, MAX_TURN]) if mode_selector < 0.35 else rng.uniform(-MAX_TURN, MAX_TURN)
        for _ in range(rng.integers(3, 25)):
            if mode_selector < 0.55:
                yield np.array([turn_rate])
            elif mode_selector < 0.7:
                yield rng.uniform(-1.5 * MAX_TURN, 1.5 * MAX_TURN, 1)
            else:
                yield compute_steering_action(env, target, gain=5)


def ram(env: Dubins, rng: np.random.Generator, episode_index: int) -> Iterator[np.ndarray]:
    """Steer towards the nearest obstacle. A stress test, excluded from training."""
    while True:
        yield compute_steering_action(
            env, OBSTACLE_CENTERS[np.linalg.norm(OBSTACLE_CENTERS - env.state[:2], axis=1).argmin()], gain=5
        )


def jitter(env: Dubins, rng: np.random.Generator, episode_index: int) -> Iterator[np.ndarray]:
    """Steer towards the goal with Gaussian action noise. A stress test, excluded from training."""
    while True:
        yield compute_steering_action(env, env.goal) + rng.normal(0, MAX_TURN)
