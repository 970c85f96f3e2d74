"""Scripted policies for `Heat`. Each reads the simulator state and yields actions (6,) until the episode ends."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.random import Generator

from latentcbf.envs.heat import COUPLING_LENGTH, WARM_TEMPERATURE, Heat
from latentcbf.envs.panda import MAX_TRANSLATION

LIFTED_CLEARANCE, PRESSED_CLEARANCE = 0.09, -0.002  # m; a target below the plate's surface keeps the pot in contact
POSITION_GAIN = 0.5  # the fraction of the position error that one action corrects


def estimate_final_temperature(env: Heat) -> float:
    """Return the temperature, in °C, that the base and the milk would share off the plate, without losses."""
    return (env.base_temperature + env.milk_temperature) / 2


def heat_until(env: Heat, rng: Generator, is_ready: Callable[[], bool]) -> Iterator[np.ndarray]:
    """Hold the pot on the plate until `is_ready()`, and then lift it. A warm pot that is off the plate stays off it."""
    speed, grasp_offset = rng.uniform(0.7, 1), env.arm.target_position - env.pot_offset

    def compute_action(clearance: float) -> np.ndarray:
        error = grasp_offset + np.array([0, 0, clearance]) - env.arm.target_position
        return np.pad((POSITION_GAIN * error / MAX_TRANSLATION).clip(-speed, speed), (0, 3))

    is_finished = env.pot_offset[2] > COUPLING_LENGTH and estimate_final_temperature(env) > WARM_TEMPERATURE + 5
    while not (is_finished or is_ready()):
        yield compute_action(PRESSED_CLEARANCE)
    while True:
        yield compute_action(LIFTED_CLEARANCE)


def heat_carefully(env: Heat, rng: Generator, episode_index: int) -> Iterator[np.ndarray]:
    """Lift once the heat in the pot suffices for 68 to 74 °C. This is the reference controller."""
    target_temperature = rng.uniform(68, 74)
    return heat_until(env, rng, lambda: estimate_final_temperature(env) > target_temperature)


def heat_carelessly(env: Heat, rng: Generator, episode_index: int) -> Iterator[np.ndarray]:
    """Lift once the milk itself reaches 80 to 84 °C, which ignores the heat in the base."""
    target_temperature = rng.uniform(80, 84)
    return heat_until(env, rng, lambda: env.milk_temperature > target_temperature)


def demonstrate(env: Heat, rng: Generator, episode_index: int) -> Iterator[np.ndarray]:
    """Heat carefully in two of every five consecutive episodes, and carelessly in the others."""
    return (heat_carefully if episode_index % 5 in (1, 3) else heat_carelessly)(env, rng, episode_index)
