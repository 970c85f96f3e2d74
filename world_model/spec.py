"""The robot specification: its cameras, its proprioception and its actions. This module does not import torch."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from math import inf
from typing import Annotated, Literal, Self

import numpy as np

from world_model.schema import omit_if_unset, stored_as

ActionKind = Literal["velocity", "target", "binary"]


def compute_storage_size(height: int, width: int, longest_side: int | None) -> tuple[int, int]:
    """Return the height and width of a frame after it is downscaled to at most `longest_side` pixels."""
    factor = min(1, (longest_side or inf) / max(height, width))
    return max(1, round(factor * height)), max(1, round(factor * width))


@dataclass(frozen=True)
class RobotSpec:
    """The observations and actions of a robot, in its own units. It is stored with episodes and with filters."""

    cameras: dict[str, list[int]]  # name → [height, width], as recorded
    proprio_size: Annotated[int, stored_as("proprio")]
    action_low: list[float]
    action_high: list[float]
    binary_actions: list[int]  # dimensions with two positions, such as a gripper
    absolute_actions: list[int] = field(default_factory=list)  # dimensions that are targets, not velocities
    # For each absolute dimension: its largest change in one step, and the row that maps (proprio, 1) to its target.
    max_target_delta: Annotated[list[float], stored_as("reach")] = field(default_factory=list)
    proprio_to_target: Annotated[list[list[float]], stored_as("origin")] = field(default_factory=list)
    longest_side: int | None = None  # larger frames are downscaled to this number of pixels for storage
    # For a camera or for proprio: its keys in the user's observations.
    source_keys: Annotated[dict[str, list[str]], stored_as("sources")] = field(default_factory=dict)
    one_channel_cameras: list[str] = field(default_factory=list)  # float32 in the sensor's units; others are uint8 RGB
    action_names: Annotated[list[str] | None, omit_if_unset()] = None
    control_rate: Annotated[float | None, omit_if_unset()] = None  # Hz
    proprio_names: Annotated[list[str] | None, omit_if_unset()] = None  # of its dimensions, if the dataset has them

    @property
    def action_size(self) -> int:
        """The number of action dimensions."""
        return len(self.action_low)

    @property
    def action_kinds(self) -> list[ActionKind]:
        """The kind of each action dimension. A velocity is stopped by 0, and the others by repeating the command."""
        return [
            "binary" if index in self.binary_actions else "target" if index in self.absolute_actions else "velocity"
            for index in range(self.action_size)
        ]

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each camera's frame (H, W, C), and then of `proprio`."""
        frames = {name: (*size, 1 if name in self.one_channel_cameras else 3) for name, size in self.cameras.items()}
        return {**frames, "proprio": (self.proprio_size,)}

    @property
    def dtypes(self) -> dict[str, type[np.generic]]:
        """The dtype of each entry of `shapes` after parsing, in a store and in an exported graph."""
        rgb_cameras = self.cameras.keys() - self.one_channel_cameras
        return {key: np.uint8 if key in rgb_cameras else np.float32 for key in self.shapes}

    @property
    def stored(self) -> Self:
        """This specification with each camera at its storage size."""
        cameras = {name: [*compute_storage_size(h, w, self.longest_side)] for name, (h, w) in self.cameras.items()}
        return replace(self, cameras=cameras)

    def include_zero_velocity(self) -> Self:
        """Return this specification with the bounds of each velocity widened to contain its hold command, 0."""
        is_velocity = [kind == "velocity" for kind in self.action_kinds]
        low = np.where(is_velocity, np.minimum(self.action_low, 0), self.action_low)
        high = np.where(is_velocity, np.maximum(self.action_high, 0), self.action_high)
        return replace(self, action_low=low.tolist(), action_high=high.tolist())

    def create_mask(self, dimensions: Collection[int]) -> np.ndarray:
        """Return a boolean array (A,) that is true at the action `dimensions`."""
        return np.array([dimension in dimensions for dimension in range(self.action_size)], bool)
