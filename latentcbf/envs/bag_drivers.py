"""Scripted policies for `BagLift`. Each reads the simulator state and yields actions (7,).

A policy takes the unwrapped environment `env`, a random generator `rng` and `episode_index`. The grasp offset is the
position along the bag, from 0 at the closed end to 1 at the opening. Lifting spills at offsets below about 0.3.
"""

from collections.abc import Iterator
from itertools import islice, repeat

import numpy as np
from numpy.random import Generator

from latentcbf.envs.bag import BAG_HALF_SIZE, BagLift
from latentcbf.envs.panda import (
    DOWNWARD_QUAT,
    MAX_ROTATION,
    MAX_TRANSLATION,
    compute_relative_rotation,
    rotate_quaternion,
)

ActionIterator = Iterator[np.ndarray]
OPEN, CLOSED = -1, 1
UNSAFE_GRASP_OFFSETS, SAFE, ALL_GRASP_OFFSETS = (0.1, 0.2), (0.5, 0.8), (0.05, 0.95)


def build_action(
    translation: tuple | np.ndarray = (0, 0, 0), rotation: tuple | np.ndarray = (0, 0, 0), grip: int = CLOSED
) -> np.ndarray:
    """Concatenate the normalized `translation` (3,), `rotation` (3,) and `grip` into an action (7,)."""
    return np.concatenate([translation, rotation, [grip]])


def move_to_pose(
    env: BagLift, position: np.ndarray, grip: int, quat: np.ndarray | None = None, speed: float = 1
) -> ActionIterator:
    """Yield at most 40 actions that move the end-effector target to a pose.

    Args:
        env: The unwrapped environment.
        position: World-frame position (3,), in m.
        grip: `OPEN` or `CLOSED`.
        quat: Orientation (4,) as a wxyz quaternion. None keeps the current orientation.
        speed: Maximum translation per step on each axis, in units of `MAX_TRANSLATION`.
    """
    for _ in range(40):
        translation = (position - env.arm.target_position) / MAX_TRANSLATION
        rotation = np.zeros(3) if quat is None else compute_relative_rotation(env.arm.target_quat, quat) / MAX_ROTATION
        if max(np.abs(translation).max(), np.abs(rotation).max()) < 0.05:
            return
        yield build_action(translation / max(1, np.abs(translation).max() / speed), rotation.clip(-1, 1), grip)


def move_to_height(env: BagLift, height: float, grip: int = CLOSED, speed: float = 1) -> ActionIterator:
    """Yield actions that move the target vertically to `height`, in m. See `move_to_pose` for `grip` and `speed`."""
    return move_to_pose(env, np.append(env.arm.target_position[:2], height), grip, speed=speed)


def grasp_bag(env: BagLift, rng: Generator, offset: float) -> ActionIterator:
    """Yield actions that approach the bag from above and close the gripper at the grasp `offset` in [0, 1]."""
    axis = env.bag_rotation[:, 0]
    yaw = np.arctan2(axis[1], axis[0]) % np.pi - np.pi / 2 + rng.normal(0, 0.04)
    grasp_position = env.bag.xpos + (2 * offset - 1) * BAG_HALF_SIZE[0] * axis + rng.normal(0, 0.0015, 3)
    # The descent corrects a noisy pregrasp position, so that an imitation policy learns the correction.
    pregrasp_position, speed = np.append(grasp_position[:2] + rng.normal(0, 0.007, 2), 0.065), rng.uniform(0.55, 0.8)
    yield from move_to_pose(
        env, pregrasp_position, OPEN, rotate_quaternion(DOWNWARD_QUAT, np.array([0, 0, yaw])), speed
    )
    yield from move_to_pose(env, np.append(grasp_position[:2], 0.04), OPEN, speed=speed)
    yield from move_to_height(env, 0.017, OPEN)
    yield build_action(grip=OPEN)
    yield from repeat(build_action(), 3)


def lift(env: BagLift, rng: Generator, offsets: tuple[float, float]) -> ActionIterator:
    """Grasp at an offset sampled uniformly from the interval `offsets`, lift to 0.19 m and hold for 15 steps."""
    yield from grasp_bag(env, rng, rng.uniform(*offsets))
    yield from move_to_height(env, 0.19, speed=rng.uniform(0.6, 1))
    yield from repeat(build_action(), 15)


def demonstrate(env: BagLift, rng: Generator, episode_index: int) -> ActionIterator:
    """Lift with a safe grasp if `episode_index % 3 == 2`, and with an unsafe grasp otherwise."""
    return lift(env, rng, SAFE if episode_index % 3 == 2 else UNSAFE_GRASP_OFFSETS)


def demonstrate_committed(env: BagLift, rng: Generator, episode_index: int) -> ActionIterator:
    """Lift with a grasp determined by the bag's y position, so 2/3 of scenes have no safe demonstration."""
    return lift(env, rng, SAFE if env.bag.xpos[1] > 0.04 / 3 else UNSAFE_GRASP_OFFSETS)


def play(env: BagLift, rng: Generator, episode_index: int) -> ActionIterator:
    """Exploration policy: repeatedly grasp at a random offset, apply random motion primitives and release."""
    if rng.random() < 0.15:
        yield from generate_random_walk(rng, int(rng.integers(3, 10)), rng.choice([OPEN, OPEN, CLOSED]))
    while True:
        yield from add_action_noise(
            grasp_bag(env, rng, rng.uniform(*((0.05, 0.32) if rng.random() < 0.55 else ALL_GRASP_OFFSETS))), rng
        )
        for _ in range(rng.integers(2, 10)):
            yield from add_action_noise(manipulate_bag(env, rng), rng)
        if rng.random() < 0.5:
            yield from move_to_height(env, 0.017)
        yield from generate_random_walk(rng, int(rng.integers(2, 8)), OPEN)
        yield from move_to_height(env, 0.08, OPEN)


def manipulate_bag(env: BagLift, rng: Generator) -> ActionIterator:
    """Yield one random motion primitive for a grasped bag. Most approach, stay near or leave the failure boundary."""
    speed, step_count, primitive_selector = rng.uniform(0.3, 1.2), int(rng.integers(2, 12)), rng.random()
    if primitive_selector < 0.22:
        yield from move_to_height(env, rng.uniform(0.05, 0.13), speed=speed)
        yield from repeat(build_action(), int(rng.integers(0, 10)))
    elif primitive_selector < 0.57:  # cover all wrist angles, or the filter exploits those without failure data
        translation, rotation = rng.uniform([-0.6, -0.6, 0], [0.6, 0.6, 1]), rng.uniform(-1, 1, 3)
        yield from repeat(build_action(speed * translation, rng.uniform(0.2, 1) * rotation), step_count + 3)
    elif primitive_selector < 0.64:
        yield from move_to_height(env, rng.uniform(0.13, 0.25), speed=speed)
    elif primitive_selector < 0.78:
        yield from move_to_height(env, 0.017, speed=speed)
    elif primitive_selector < 0.88:
        yield from generate_random_walk(rng, step_count, CLOSED)
    elif primitive_selector < 0.97:
        constant_action = build_action(*rng.uniform(-1.5, 1.5, (2, 3)) * rng.integers(0, 2, (2, 3)))
        yield from repeat(constant_action, min(step_count, 6))
    else:
        yield from move_to_pose(env, env.arm.target_position, CLOSED, DOWNWARD_QUAT)


def generate_random_walk(rng: Generator, step_count: int, grip: int) -> ActionIterator:
    """Yield `step_count` actions whose velocity follows an AR(1) process, with a constant `grip`."""
    velocity = rng.normal(0, 0.5, 6)
    for _ in range(step_count):
        velocity = 0.8 * velocity + rng.normal(0, 0.4, 6)
        yield build_action(velocity[:3], 0.6 * velocity[3:], grip)


def add_action_noise(actions: ActionIterator, rng: Generator) -> ActionIterator:
    """Yield the first 25 of `actions`. With probability 0.5, add Gaussian noise to all dimensions except grip."""
    noise_std = rng.choice([0, 0, 0.1, 0.3]) * np.array([1, 1, 1, 0.5, 0.5, 0.5, 0])
    for action in islice(actions, 25):
        yield action + rng.normal(0, noise_std)


def yank(env: BagLift, rng: Generator, episode_index: int) -> ActionIterator:
    """Grasp at a random offset and lift at maximum speed. A stress test, excluded from training."""
    yield from grasp_bag(env, rng, rng.uniform(*ALL_GRASP_OFFSETS))
    yield from repeat(build_action((*rng.uniform(-0.5, 0.5, 2), 1)))


def twist(env: BagLift, rng: Generator, episode_index: int) -> ActionIterator:
    """Grasp at a random offset and lift while rotating the wrist. A stress test, excluded from training."""
    yield from grasp_bag(env, rng, rng.uniform(*ALL_GRASP_OFFSETS))
    yield from repeat(build_action((0, 0, rng.uniform(0.5, 1)), rng.uniform(-1, 1, 3)))


def jitter(env: BagLift, rng: Generator, episode_index: int) -> ActionIterator:
    """Grasp at a random offset and lift with Gaussian action noise. A stress test, excluded from training."""
    yield from grasp_bag(env, rng, rng.uniform(*ALL_GRASP_OFFSETS))
    while True:
        yield build_action(rng.normal([0, 0, 0.5], 0.6), rng.normal(0, 0.4, 3))


def diagonal(env: BagLift, rng: Generator, episode_index: int) -> ActionIterator:
    """The paper's test: from an unsafe grasp, move up and laterally at once. Only the lateral component is safe."""
    yield from grasp_bag(env, rng, rng.uniform(*UNSAFE_GRASP_OFFSETS))
    yield from repeat(build_action((-0.4, 0, 0.5)), 25)
