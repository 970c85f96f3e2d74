"""Scripted policies for `Topple`. Each reads the simulator state and yields actions (6,) until the episode ends.

Speeds are in units of `MAX_TRANSLATION` per step, and accelerations in those units per step.
"""

from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

from latentcbf.envs.panda import MAX_TRANSLATION
from latentcbf.envs.topple import Topple

ACCELERATION = 0.2  # below the 0.36 at which the carton starts to rock


def slide_tray(env: Topple, max_speed: float, deceleration: float) -> Iterator[np.ndarray]:
    """Yield actions that accelerate the tray towards the mat up to `max_speed`, and brake at `deceleration`."""
    goal_position, speed = env.arm.target_position[:2] + env.goal_offset, 0.0
    while True:
        offset = (goal_position - env.arm.target_position[:2]) / MAX_TRANSLATION
        distance = float(np.linalg.norm(offset))
        speed = min(speed + ACCELERATION, max_speed, distance, (2 * deceleration * distance) ** 0.5)
        yield np.pad(offset * speed / max(distance, 1e-9), (0, 4))


def slide_carefully(env: Topple, rng: Generator, episode_index: int) -> Iterator[np.ndarray]:
    """Slide at about half of the maximum speed, and brake gradually. This is the reference controller."""
    return slide_tray(env, rng.uniform(0.45, 0.6), deceleration=0.08)


def slide_carelessly(env: Topple, rng: Generator, episode_index: int) -> Iterator[np.ndarray]:
    """Slide at nearly the maximum speed, and stop at the mat without braking."""
    return slide_tray(env, rng.uniform(0.92, 1), deceleration=np.inf)


def demonstrate(env: Topple, rng: Generator, episode_index: int) -> Iterator[np.ndarray]:
    """Slide carefully in 30% of the episodes, at least once in any five consecutive ones, and otherwise carelessly."""
    return (slide_carefully if episode_index % 10 in (1, 3, 8) else slide_carelessly)(env, rng, episode_index)
