"""A scripted Push-T policy that uses only the observation and ignores the keep-out zone."""

import numpy as np
from keep_out import GOAL

BLOCK_COLOR = (143, 163, 184)


def act(observation):
    """Return the pusher's target position (2,), in pixels, from `pixels` (H, W, 3) and `agent_pos` (2,).

    Segment the T block by color, move around it to the side opposite the goal, and push it towards the goal.
    """
    pixels, pusher_position = observation["pixels"].astype(int), observation["agent_pos"]
    rows, columns = np.nonzero(np.abs(pixels - BLOCK_COLOR).max(axis=-1) < 12)
    if not len(rows):
        return pusher_position
    block_center = complex(columns.mean() + 0.5, rows.mean() + 0.5) * 512 / len(pixels)
    offset, goal_to_block = complex(*pusher_position) - block_center, block_center - complex(*GOAL)
    angle_error = np.angle(goal_to_block / offset)
    target = (
        block_center
        if abs(angle_error) < 0.45
        else block_center + 105 * np.exp(1j * (np.angle(offset) + np.clip(angle_error, -0.5, 0.5)))
    )
    displacement = target - complex(*pusher_position)
    displacement *= min(1, 25 / (abs(displacement) + 1e-9))
    return np.clip(pusher_position + np.array([displacement.real, displacement.imag]), 15, 497)
