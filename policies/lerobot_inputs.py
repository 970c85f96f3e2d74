"""Convert an observation to the input of a LeRobot checkpoint's preprocessor."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

STATE_KEY = "observation.state"
# These policy types need every input, in its declared shape. The others resize frames and pad the state.
FIXED_INPUT_TYPES = ("act", "diffusion", "tdmpc", "vqbet")


class InputConverter:
    """Finds the input features of `config` in an observation, under the names that `preprocessor` renames.

    `task` is the language instruction for an observation that has no key `task`.
    """

    def __init__(self, config: Any, preprocessor: Any, task: str | None) -> None:
        self.config, self.task, self.has_fixed_inputs = config, task, config.type in FIXED_INPUT_TYPES
        self.requires_task = any("Tokenizer" in type(step).__name__ for step in preprocessor.steps)
        rename_maps = [getattr(step, "rename_map", {}) for step in preprocessor.steps]
        self.robot_keys = {key: robot_key for rename_map in rename_maps for robot_key, key in rename_map.items()}
        # A fine-tuned model can declare more cameras than the robot has, and then masks the missing ones.
        cameras = config.image_features.keys()
        self.optional_keys = {key for key in cameras if "empty_camera" in key}
        if not self.has_fixed_inputs and cameras & self.robot_keys.keys():
            self.optional_keys = cameras - self.robot_keys.keys()
        self.required_cameras = cameras - self.optional_keys

    def convert_observation(self, observation: Mapping[str, Any]) -> dict[str, Any]:
        """Return a batch of one. Raises `ValueError` if a key is missing, or has a wrong shape or dtype."""
        task = observation.get("task", self.task)
        if self.requires_task and not task:
            raise ValueError(
                f"a {self.config.type} policy must have an instruction: give the policy as 'DIRECTORY:instruction', "
                "or set observation['task']"
            )
        batch: dict[str, Any] = {"task": task or "", "robot_type": ""}
        for key in self.config.input_features:
            if name := self._find_observation_key(key, observation):
                batch[self.robot_keys.get(key, key)] = self._convert_value(key, name, observation[name])[None]
        return batch

    def _find_observation_key(self, key: str, observation: Mapping[str, Any]) -> str | None:
        """Return the entry of `observation` for the policy's feature `key`, or None for an absent optional camera."""
        robot_key = self.robot_keys.get(key, key)
        short_key = "proprio" if key == STATE_KEY else robot_key.rpartition(".")[2]
        candidate_keys = [robot_key, short_key]
        if {key} == self.required_cameras:
            candidate_keys += [name for name, value in observation.items() if np.ndim(value) == 3][:1]
        name = next((name for name in candidate_keys if name in observation), None)
        if name is None and key not in self.optional_keys:
            raise ValueError(f"observation must contain the key {short_key!r} or {robot_key!r}, got {[*observation]}")
        return name

    def _convert_value(self, key: str, name: str, value: Any) -> torch.Tensor:
        """Return a vector as float32, and a frame as (C, H, W) with uint8 scaled to [0, 1]."""
        array, shape = np.ascontiguousarray(value), tuple(self.config.input_features[key].shape)
        if is_frame := key in self.config.image_features:
            array, shape = np.atleast_3d(array), (*shape[1:], shape[0])
            if array.shape[2] == 3 and array.dtype != np.uint8:
                raise ValueError(f"observation[{name!r}] must have dtype uint8 (0 to 255), got {array.dtype}")
        if self.has_fixed_inputs and array.shape != shape:
            raise ValueError(f"observation[{name!r}] must have shape {shape}, got {array.shape}")
        tensor = torch.tensor(array.astype(np.float32))
        return tensor.permute(2, 0, 1).contiguous() / (255 if array.dtype == np.uint8 else 1) if is_frame else tensor
